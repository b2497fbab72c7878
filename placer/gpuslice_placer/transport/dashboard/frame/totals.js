// The whole fleet's totals, at the head of every view.
import { OldMark } from "../components/freshness.js";
import { figure, percent, size } from "../format.js";
import { html } from "../ui.js";

function Total({ name, value, of, bad, old }) {
  return html`
    <div class=${bad && "bad"}>
      <dt>${name}</dt>
      <dd>${value}${of && html`<small> of ${of}</small>`}${old && html`<${OldMark} />`}</dd>
    </div>`;
}

export function Totals({ totals }) {
  const gpus = Object.values(totals.gpus).reduce((sum, count) => sum + count, 0);
  const { grantedMib, usedMib } = totals;
  // JSON has 64-bit numbers as text. Memory counts only on hosts that are up, and use only on GPUs that have figures.
  const [usableMib, measuredMib] = [Number(totals.usableMib), Number(totals.measuredMib)];
  const old = totals.freshness.old > 0;
  return html`
    <dl id="totals">
      <${Total} name=${totals.simulated ? "Hosts (simulated)" : "Hosts"} value=${figure(totals.hosts)} />
      ${totals.hostsDown > 0 && html`<${Total} name="Down" value=${figure(totals.hostsDown)} bad />`}
      <${Total} name="GPUs free" value=${figure(totals.gpus.free ?? 0)} of=${figure(gpus)} old=${old} />
      ${totals.gpus.booked > 0 && html`<${Total} name="Booked, empty" value=${figure(totals.gpus.booked)} />`}
      ${totals.gpus.unhealthy > 0 && html`<${Total} name="Unhealthy" value=${figure(totals.gpus.unhealthy)} bad />`}
      <${Total} name="Memory granted" value=${usableMib ? percent(grantedMib, usableMib) : "unknown"}
        of=${usableMib > 0 && size(usableMib)} />
      <${Total} name="Really used" value=${measuredMib ? percent(usedMib, measuredMib) : "unknown"}
        of=${measuredMib > 0 && measuredMib < usableMib && size(measuredMib)} old=${old && measuredMib > 0} />
      <${Total} name="Grants" value=${figure(totals.grants)} />
      <${Total} name="Waiting" value=${figure(totals.waiting)} />
    </dl>`;
}
