// The view of the day plan: what each GPU is to run over the next 24 hours.
import { Problems } from "../components/states.js";
import { Bar, Legend, Slice } from "../draw.js";
import { clock } from "../format.js";
import { addStyles, html } from "../ui.js";

addStyles(import.meta.url);

const DAY_S = 86400;
const MARKED_HOURS = [1, 4, 7, 10, 13, 16, 19, 22];
const MAX_LEFT_OUT = 50;
const LEGEND = [{ text: "service", filled: 1 }, { text: "running work" }, { text: "planned job", kind: "planned" }];

const wholeMinute = (at) => at - (at % 60);

function Lane({ label, kind, children }) {
  return html`<div class="lane"><span class="faint">${label}</span><${Bar} kind=${kind}>${children}<//></div>`;
}

function Block({ block, now }) {
  const start = Math.max(now, wholeMinute(block.start));
  const end = wholeMinute(block.end);
  return html`
    <${Slice} kind=${block.kind} label=${block.name} start=${(start - now) / DAY_S} length=${(end - start) / DAY_S}
      words="${block.name}, ${block.kind}, from ${clock(start)} to ${clock(end)}"
      filled=${block.kind === "service" ? 1 : 0} />`;
}

export function DayPlan({ page: { plan } }) {
  const now = wholeMinute(plan.at);
  const marks = MARKED_HOURS.map((hour) => now - (now % 3600) + 3600 * hour).map((at) => html`
    <${Slice} label="| ${clock(at)}" words=${clock(at)} start=${(at - now) / DAY_S} length=${0.08} />`);
  const lanes = plan.hosts.flatMap((host) => host.gpus.map((gpu) => {
    const label = `${host.name} ${gpu}`;
    const blocks = plan.blocks.filter((block) => block.host === host.name && block.gpus.includes(gpu));
    return html`
      <${Lane} key=${label} label=${label}>${blocks.map((block) => html`<${Block} block=${block} now=${now} />`)}<//>`;
  }));
  const problems = [
    ...plan.leftOut.slice(0, MAX_LEFT_OUT).map((each) => `${each.name} is left out: ${each.reason.message}`),
    ...plan.shortfall.map((each) => `${each.service} has no room for ${each.replicas} replicas at ${clock(each.at)}.`),
  ];
  return html`
    <section class="panel day"><${Lane} kind="axis">${marks}<//>${lanes}<${Problems} texts=${problems} /></section>
    <${Legend} entries=${LEGEND}>${!plan.planning && "Planning is off, so jobs go by fair order."}<//>`;
}
