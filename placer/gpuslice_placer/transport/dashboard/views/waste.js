// The view of waste: the grants that were idle, or much larger than they needed, in the address's last `days`.
import { GrantLink } from "../components/links.js";
import { Choice, REPORT_POLLING, ReportControls } from "../components/report_controls.js";
import { Empty, Loaded } from "../components/states.js";
import { Table } from "../components/table.js";
import { dateAndTime, figure, size } from "../format.js";
import { usePoll } from "../polling.js";
import { html, useMemo } from "../ui.js";

const PERIODS = [["1", "The last day"], ["7", "The last 7 days"], ["30", "The last 30 days"]];
const DAY_S = 86400;
const MAX_ROWS = 100;

const holds = ({ devices, memoryMib }) => (devices > 1 ? `${devices} × ${size(memoryMib)}` : size(memoryMib));
const activity = ({ meanUtilization }) => (meanUtilization == null ? "unknown" : `${meanUtilization}%`);

// A line would otherwise break inside a flag, at its hyphens. Splitting at a group puts the flags at the odd places.
const withWholeFlags = (advice) =>
  advice.split(/(--[a-z-]+)/).map((text, at) => (at % 2 ? html`<span class="unbroken">${text}</span>` : text));

const COLUMNS = [
  { title: "Grant", cell: (grant) => html`<${GrantLink} id=${grant.id} name=${grant.name} />` },
  { title: "User", cell: (grant) => html`<bdi>${grant.user}</bdi> <small>${grant.queue}</small>` },
  { title: "State", cell: (grant) => html`${grant.state} ${grant.idle && html`<span class="badge warn">idle</span>`}` },
  { title: "Holds", numeric: true, cell: holds },
  { title: "Peak", numeric: true, cell: (grant) => size(grant.use.peakMib) },
  { title: "SMs", numeric: true, cell: (grant) => activity(grant.use) },
  { title: "GPU-hours wasted", numeric: true, cell: (grant) => figure(grant.wastedGpuHours) },
  { title: "What would do", wide: true, cell: (grant) => withWholeFlags(grant.advice ?? "") },
];

function WastefulGrants({ waste: { grants, since } }) {
  if (grants.length === 0) return html`<${Empty}>No grant that was measured is idle, or much larger than it needs.<//>`;
  const hours = grants.reduce((sum, grant) => sum + grant.wastedGpuHours, 0);
  return html`
    <section class="panel">
      <h2>${figure(hours)} GPU-hours were wasted <small>by grants that ran since ${dateAndTime(since)}</small></h2>
      <${Table} label="Waste" columns=${COLUMNS} rows=${grants.slice(0, MAX_ROWS)} rowKey=${(grant) => grant.id} />
    </section>
    ${grants.length > MAX_ROWS && html`
      <p class="faint">These are the worst ${MAX_ROWS}. The CSV has all ${figure(grants.length)}.</p>`}`;
}

export function Waste({ address }) {
  const days = PERIODS.some(([value]) => value === address.days) ? address.days : "7";
  // The period's start is fixed when it is chosen, since a request that changed with the clock would never rest.
  const request = useMemo(() => ({ since: Date.now() / 1000 - days * DAY_S }), [days]);
  const poll = usePoll("GetWaste", request, REPORT_POLLING);
  return html`
    <${ReportControls} request=${{ waste: request }} fileName="gpuslice-waste-${days}d.csv">
      <${Choice} title="Period" field="days" value=${days} choices=${PERIODS} />
    <//>
    <${Loaded} poll=${poll}>${(waste) => html`<${WastefulGrants} waste=${waste} />`}<//>`;
}
