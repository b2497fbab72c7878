// The page of one sweep: the counts of its jobs, and a page each of those that run, wait and have ended.
import { Actions } from "../actions/actions.js";
import { SWEEP_DIALOGS } from "../actions/sweep.js";
import { changeAddress } from "../address.js";
import { useDetail } from "../components/detail.js";
import { Facts, SubjectHeading } from "../components/facts.js";
import { JobList } from "../components/job_list.js";
import { inWords, SweepCounts } from "../components/job_status.js";
import { GrantLink } from "../components/links.js";
import { Loaded } from "../components/states.js";
import { dateAndTime, figure } from "../format.js";
import { html } from "../ui.js";

function ResultChoice({ sweep, result = "" }) {
  const option = ([value, count]) => html`
    <option key=${value} value=${value}>${inWords(value)} (${figure(count)})</option>`;
  return html`
    <select aria-label="Result" value=${result}
      onChange=${(event) => changeAddress({ result: event.target.value, ended: "" })}>
      <option value="">Any result</option>
      ${Object.entries(sweep.results).sort().map(option)}
    </select>`;
}

function SweepDetail({ detail, address }) {
  const { sweep } = detail;
  const request = { sweep: sweep.id };
  const facts = [
    ["Id", sweep.id],
    ["User", sweep.user],
    ["Jobs", figure(sweep.jobs)],
    ["Most at once", sweep.maxRunning && figure(sweep.maxRunning)],
    ["Next to start", sweep.nextJob && html`<${GrantLink} id=${sweep.nextJob} />`],
    ["Submitted", dateAndTime(sweep.createdAt)],
    ["Ended", sweep.endedAt && dateAndTime(sweep.endedAt)],
  ];
  return html`
    <section class="panel">
      <${SubjectHeading} name=${sweep.name} status=${html`<${SweepCounts} sweep=${sweep} />`}>
        <${Actions} detail=${detail} dialogs=${SWEEP_DIALOGS} />
      <//>
      <${Facts} facts=${facts} />
    </section>
    ${!sweep.endedAt && html`
      <${JobList} title="Running" phase="running" request=${request} address=${address} empty="No job is running." />
      <${JobList} title="Waiting" phase="waiting" request=${request} address=${address} empty="No job waits." />`}
    <${JobList} title="Ended" phase="ended" request=${{ ...request, result: address.result }} address=${address}
      empty="No job to show.">
      <${ResultChoice} sweep=${sweep} result=${address.result} />
    <//>`;
}

export function SweepPage({ address }) {
  const poll = useDetail("sweep", address, (detail) => detail.sweep.id);
  return html`<${Loaded} poll=${poll}>${(detail) => html`<${SweepDetail} detail=${detail} address=${address} />`}<//>`;
}
