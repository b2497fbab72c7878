// The view of the caller's own jobs. Each of their sweeps is one row.
import { JobList } from "../components/job_list.js";
import { useIdentity } from "../session.js";
import { html } from "../ui.js";

export function Mine({ address }) {
  const identity = useIdentity();
  return html`
    ${identity && html`<p class="faint">These are the jobs of <bdi>${identity.user}</bdi>, who is signed in.</p>`}
    ${identity?.role === "viewer" && html`
      <p class="notice">
        A viewer's token only looks. To see your own jobs and act on them, run <code>gpuslice dashboard</code> and open
        the link that it prints.
      </p>`}
    <${JobList} title="Running" phase="running" address=${address} empty="Nothing of yours is running." />
    <${JobList} title="Waiting" phase="waiting" address=${address} empty="Nothing of yours waits." />
    <${JobList} title="Recent" phase="ended" address=${address}
      empty="Nothing of yours has ended in the last three days." />`;
}
