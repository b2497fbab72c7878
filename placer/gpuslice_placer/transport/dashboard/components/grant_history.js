// The charts of one grant's memory and activity over its life, for its page.
import { size } from "../format.js";
import { usePoll } from "../polling.js";
import { html } from "../ui.js";
import { Chart, UNITS } from "./chart.js";

const REFRESH_MS = 10_000; // The placer takes a sample this often.
const MEMORY = [
  { field: "grantedMib", label: "granted", colour: "faint", style: "dashed" },
  { field: "peakUsedMib", label: "peak", colour: "warn", style: "dotted" },
  { field: "usedMib", label: "used", colour: "accent", style: "area" },
];
export const ACTIVITY = [
  { field: "peakUtilization", label: "peak", colour: "warn", style: "dotted" },
  { field: "utilization", label: "mean", colour: "good", style: "area" },
];

function Charts({ history: { points, stepSeconds } }) {
  const peaks = points.flatMap((point) => point.peakUsedMib ?? []);
  const hasActivity = points.some((point) => point.utilization != null);
  return html`
    <div class="charts">
      <${Chart} title="GPU memory" points=${points} step=${stepSeconds} lines=${MEMORY} unit=${UNITS.memory}>
        ${peaks.length > 0 && html`<p class="note">Its highest peak was ${size(Math.max(...peaks))}.</p>`}
      <//>
      <${Chart} title="GPU activity" points=${points} step=${stepSeconds} lines=${ACTIVITY} unit=${UNITS.percent}>
        ${!hasActivity && html`
          <p class="note">No activity has been measured. The driver does not tell it under MIG or MPS.</p>`}
      <//>
    </div>
    <p class="note faint">A gap is a time when it did not run, or was not measured.</p>`;
}

// `id` is the grant's id.
export function GrantHistory({ id }) {
  const { data, error } = usePoll("GetGrantHistory", { name: id }, { everyMs: REFRESH_MS });
  const empty = "Nothing has been recorded. A grant's use is sampled every 10 s while it holds a GPU.";
  return html`
    <section class="panel">
      <h2>History</h2>
      ${error && html`<p class="note bad">${error.message}</p>`}
      ${data && (data.points.length > 0 ? html`<${Charts} history=${data} />` : html`<p class="faint">${empty}</p>`)}
    </section>`;
}
