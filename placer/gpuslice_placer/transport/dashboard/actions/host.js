// The dialogs that cordon, drain and resume a host. They list the work that is there now, since more may arrive.
import { ConfirmDialog } from "../components/confirm.js";
import { dateAndTime, figure } from "../format.js";
import { call } from "../placer.js";
import { html, useState } from "../ui.js";

const MAX_NAMES = 5;
const MAX_NOTE_LENGTH = 256;

const HostName = ({ host }) => html`<b><bdi>${host.name}</bdi></b>`;

const NoteField = ({ host }) => html`
  <label>Note, which users see <input name="note" maxlength=${MAX_NOTE_LENGTH} defaultValue=${host.note} /></label>`;

// Lists the host's grants by user, after `fate`, which says what happens to them.
function Work({ detail, fate }) {
  const byUser = [...Map.groupBy(detail.grants, (grant) => grant.user)];
  const names = (grants) => {
    const more = grants.length > MAX_NAMES ? ` and ${figure(grants.length - MAX_NAMES)} more` : "";
    return grants.slice(0, MAX_NAMES).map((grant) => grant.name).join(", ") + more;
  };
  const item = ([user, grants]) => html`<li key=${user}><bdi>${user}</bdi>: <bdi>${names(grants)}</bdi></li>`;
  return html`
    ${byUser.length ? html`<div>${fate}<ul>${byUser.map(item)}</ul></div>` : html`<p>No grant is on it now.</p>`}
    ${detail.host.slurmJobs.length > 0 && html`<p>Slurm's own jobs there are left alone.</p>`}`;
}

function Cordon({ detail, onClose }) {
  const { host } = detail;
  return html`
    <${ConfirmDialog} title="Cordon this host?" confirmLabel="Cordon the host" onClose=${onClose}
      onConfirm=${({ note }) => call("ManageHost", { host: host.name, action: "cordon", note })}>
      <p><${HostName} host=${host} /> takes no new work until it is resumed.</p>
      <${Work} detail=${detail} fate="This work keeps running:" />
      <${NoteField} host=${host} />
    <//>`;
}

const DRAINS = {
  wait: { label: "Let it finish", fate: "This work runs to its end, and services move their replicas:" },
  by: { label: "Stop it at a set time", fate: "The users of this work are told, and what still runs then is stopped:" },
  force: { label: "Stop it now", fate: "This work is stopped now:" },
};

function Drain({ detail, onClose }) {
  const { host } = detail;
  const [kind, setKind] = useState("wait");
  const drain = ({ note, by }) =>
    call("ManageHost", { host: host.name, action: "drain", force: kind === "force", by, note, timeoutSeconds: 0 });
  return html`
    <${ConfirmDialog} title="Drain this host?" confirmLabel="Drain the host" danger=${kind !== "wait"}
      onConfirm=${drain} onClose=${onClose}>
      <p><${HostName} host=${host} /> takes no new work until it is resumed.</p>
      <label>
        Running work
        <select value=${kind} onChange=${(event) => setKind(event.target.value)}>
          ${Object.entries(DRAINS).map(([value, { label }]) => html`<option value=${value}>${label}</option>`)}
        </select>
      </label>
      ${kind === "by" && html`
        <label>When, such as 2h, or fri 18:00 in the placer's time zone <input name="by" required /></label>`}
      <${Work} detail=${detail} fate=${DRAINS[kind].fate} />
      ${kind !== "wait" && html`
        <p>A job stops on all its hosts, and loses any work that is not saved. One with requeue waits again.</p>`}
      ${kind === "wait" && host.drainBy && html`
        <p>What still runs at ${dateAndTime(host.drainBy)} is stopped all the same, as was set earlier.</p>`}
      <${NoteField} host=${host} />
    <//>`;
}

function Resume({ detail, onClose }) {
  const { host } = detail;
  const cordonedGpus = host.gpus.filter((gpu) => gpu.cordoned).map((gpu) => gpu.index);
  return html`
    <${ConfirmDialog} title="Resume this host?" confirmLabel="Resume the host" onClose=${onClose}
      onConfirm=${() => call("ManageHost", { host: host.name, action: "resume" })}>
      <p>
        <${HostName} host=${host} /> takes anyone's new work again, and nobody's work is stopped.
        ${detail.draining && " Its drain is called off."}
        ${cordonedGpus.length > 0 && ` The cordon is also lifted from GPU ${cordonedGpus.join(", ")}.`}
      </p>
      ${host.note && html`<p>Its note is removed: <bdi>${host.note}</bdi></p>`}
    <//>`;
}

export const HOST_DIALOGS = {
  cordon: { label: "Cordon", Dialog: Cordon },
  drain: { label: "Drain", Dialog: Drain },
  resume: { label: "Resume", Dialog: Resume },
};
