// The whole fleet's totals, at the head of every view.
import { figure, percent, size } from "../format.js";
import { html } from "../ui.js";

function Total({ name, value, of, bad }) {
  return html`
    <div class=${bad && "bad"}>
      <dt>${name}</dt>
      <dd>${value}${of && html`<small> of ${of}</small>`}</dd>
    </div>`;
}

export function Totals({ totals }) {
  const gpus = Object.values(totals.gpus).reduce((sum, count) => sum + count, 0);
  const { grantedMib, usedMib, usableMib } = totals;
  return html`
    <dl id="totals">
      <${Total} name=${totals.simulated ? "Hosts (simulated)" : "Hosts"} value=${figure(totals.hosts)} />
      ${totals.hostsDown > 0 && html`<${Total} name="Down" value=${figure(totals.hostsDown)} bad />`}
      <${Total} name="GPUs free" value=${figure(totals.gpus.free ?? 0)} of=${figure(gpus)} />
      ${totals.gpus.unhealthy > 0 && html`<${Total} name="Unhealthy" value=${figure(totals.gpus.unhealthy)} bad />`}
      <${Total} name="Memory granted" value=${percent(grantedMib, usableMib)} of=${size(usableMib)} />
      <${Total} name="Really used" value=${percent(usedMib, usableMib)} />
      <${Total} name="Grants" value=${figure(totals.grants)} />
      <${Total} name="Waiting" value=${figure(totals.waiting)} />
    </dl>`;
}
