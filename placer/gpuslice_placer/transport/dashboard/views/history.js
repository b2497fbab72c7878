// The view of the past: the fleet's use and a queue's waits, over a day, a week or a month.
import { changeAddress } from "../address.js";
import { Chart, UNITS } from "../components/chart.js";
import { ACTIVITY } from "../components/grant_history.js";
import { dateAndTime, duration } from "../format.js";
import { usePoll } from "../polling.js";
import { addStyles, html, useMemo } from "../ui.js";

addStyles(import.meta.url);

const REFRESH_MS = 10_000; // The placer takes a sample this often.
const SPANS = { day: "Day", week: "Week", month: "Month" };
const line = (field, label, colour, style, absent) => ({ field, label, colour, style, absent });
const GPUS = [
  line("gpus", "on hosts that are up", "faint", "dashed"),
  line("peakGrantedGpus", "peak", "warn", "dotted"),
  line("grantedGpus", "granted", "accent", "area"),
];
const MEMORY = [
  line("usableMib", "usable", "faint", "dashed"),
  line("grantedMib", "granted", "text", "solid"),
  line("peakUsedMib", "peak", "warn", "dotted"),
  line("usedMib", "used", "accent", "area"),
];
const HOSTS_DOWN = [line("hostsDown", "most at once", "bad", "area")];
const WAITING = [line("peakWaiting", "peak", "warn", "dotted"), line("waiting", "mean", "accent", "area")];
const WAITS = [
  line("longestWaitSeconds", "longest", "warn", "dotted"),
  line("meanWaitSeconds", "mean of those that started", "accent", "area", "–"),
];

const isSampled = (point) => point.hostsDown != null;

// Returns the history without the time before its first sample, or null if it has none.
function recordedPart(history) {
  const first = history?.use.findIndex(isSampled) ?? -1;
  if (first < 0) return null;
  // The newest step may only just have begun, which is no gap.
  const end = isSampled(history.use.at(-1)) ? undefined : -1;
  return { ...history, use: history.use.slice(first, end), waits: history.waits.slice(first, end) };
}

function Spans({ span }) {
  return html`
    <div class="buttons" role="group" aria-label="Span">
      ${Object.entries(SPANS).map(([name, title]) => html`
        <button aria-pressed=${String(name === span)} onClick=${() => changeAddress({ span: name })}>
          ${title}
        </button>`)}
    </div>`;
}

function QueueChoice({ queue, queues }) {
  return html`
    <label>
      Queue${" "}
      <select value=${queue} onChange=${(event) => changeAddress({ queue: event.target.value })}>
        <option value="">All queues</option>
        ${[...new Set([...queues, queue])].filter(Boolean).map((name) => html`<option value=${name}>${name}</option>`)}
      </select>
    </label>`;
}

function Charts({ history: { use, waits, queue, stepSeconds: step } }) {
  const chart = (title, points, lines, unit) => html`<${Chart} ...${{ title, points, step, lines, unit }} />`;
  return html`
    <section class="panel">
      <h2>The fleet's use</h2>
      <div class="charts">
        ${chart("GPUs", use, GPUS, UNITS.count)}
        ${chart("GPU memory", use, MEMORY, UNITS.memory)}
        ${chart("GPU activity", use, ACTIVITY, UNITS.percent)}
        ${chart("Hosts not heard", use, HOSTS_DOWN, UNITS.count)}
      </div>
    </section>
    <section class="panel">
      <h2>Waits in ${queue || "all queues"}</h2>
      <div class="charts">
        ${chart("Waiting grants", waits, WAITING, UNITS.count)}
        ${chart("Time waited", waits, WAITS, UNITS.time)}
      </div>
    </section>
    <p class="note faint">
      From ${dateAndTime(use[0].at)}, in steps of ${duration(step)}. A gap is a time when nothing was measured.
      Point at a chart, or focus it and use the arrow keys, to read a step's figures.
    </p>`;
}

export function History({ address: { span = "day", queue = "" } }) {
  const { data, latest, error } = usePoll("GetFleetHistory", { span, queue }, { everyMs: REFRESH_MS });
  // The last charts stay while the next load, so that the page does not jump, but never in place of a refusal.
  const answer = error ? data : latest;
  const history = useMemo(() => recordedPart(answer), [answer]);
  return html`
    <div class="history">
      <div class="choices">
        <${Spans} span=${span} />
        <${QueueChoice} queue=${queue} queues=${latest?.queues ?? []} />
      </div>
      ${error?.code && html`<p class="notice bad" role="alert">${error.message}</p>`}
      ${history && html`<${Charts} history=${history} />`}
      ${answer && !history && html`<p class="empty">Nothing has been recorded yet. A sample is taken every 10 s.</p>`}
    </div>`;
}
