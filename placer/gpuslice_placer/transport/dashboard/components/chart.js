// A chart of figures over time. Its legend gives one point's figures as text, and the mouse or the keys choose which.
import { clock, dateAndTime, duration, figure, size } from "../format.js";
import { addStyles, html, useEffect, useRef, useState } from "../ui.js";

addStyles(import.meta.url);

const MINUTE = 60;
const HOUR = 3600;
const decimalTicks = [1, 10, 100, 1000, 1e4, 1e5].flatMap((power) => [power, 2 * power, 5 * power]);

// What an axis measures: how to `format` a value, the distances between its `ticks`, and how high it is `atLeast`.
export const UNITS = {
  count: { format: (value) => figure(value, 1), ticks: decimalTicks, atLeast: 1 },
  percent: { format: (value) => `${figure(value, 0)}%`, ticks: [25], atLeast: 100 },
  memory: { format: size, ticks: Array.from({ length: 24 }, (_, power) => 512 * 2 ** power), atLeast: 1024 },
  time: {
    format: duration,
    ticks: [15, 30, MINUTE, 2 * MINUTE, 5 * MINUTE, 15 * MINUTE, 30 * MINUTE, HOUR, 2 * HOUR, 6 * HOUR, 12 * HOUR]
      .concat(decimalTicks.map((days) => days * 24 * HOUR)),
    atLeast: MINUTE,
  },
};

// How many points each key moves by, as on a slider.
const MOVES = {
  ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1, PageDown: -10, PageUp: 10, Home: -Infinity, End: Infinity,
};

function periodOf(at, step) {
  if (step < MINUTE) return `${dateAndTime(at)}:${String(at % MINUTE).padStart(2, "0")}, for ${duration(step)}`;
  return `${dateAndTime(at)} to ${step < 12 * HOUR ? clock(at + step) : dateAndTime(at + step)}`;
}

// Returns a `Plot` in the element, or null until its module has loaded.
function usePlot(element, lines, unit, onPoint) {
  const [plot, setPlot] = useState(null);
  useEffect(() => {
    let made, gone;
    import("./plot.js").then(({ Plot }) => {
      if (!gone) setPlot((made = new Plot(element.current, lines, unit, onPoint)));
    });
    return () => {
      gone = true;
      made?.destroy();
    };
  }, [lines, unit]);
  return plot;
}

// `points` are `step` seconds apart, and there is at least one. Each has `at`, and the figures that are known.
// A line is `{field, label, colour, style}`: `colour` names a CSS variable, and `style` is area, solid, dashed or
// dotted, so that lines differ by more than colour. Its optional `absent` stands for a missing figure.
// `lines` and `unit`, which is one of `UNITS`, must be constants. The children follow as remarks.
export function Chart({ title, points, step, lines, unit, children }) {
  const element = useRef();
  // The choice is a time and not an index, so that it stays in place when the points move on.
  const [chosenAt, setChosenAt] = useState(null);
  const shown = useRef();
  shown.current = points;
  const plot = usePlot(element, lines, unit, (index) => setChosenAt(shown.current[index]?.at ?? null));
  useEffect(() => plot?.show(points, step), [plot, points, step]);

  const chosen = chosenAt === null ? -1 : points.findLastIndex(({ at }) => at <= chosenAt);
  const index = chosen < 0 ? points.length - 1 : chosen;
  const point = points[index];
  const valueOf = ({ field, absent = "unknown" }) => (point[field] == null ? absent : unit.format(point[field]));
  const period = periodOf(point.at, step);

  function move(event) {
    if (!(event.key in MOVES) || event.altKey || event.metaKey) return;
    event.preventDefault();
    const { at } = points[Math.max(0, Math.min(points.length - 1, index + MOVES[event.key]))];
    setChosenAt(at);
    plot?.pointAt(at + step / 2);
  }

  function leave() {
    setChosenAt(null);
    plot?.pointAt(null);
  }

  return html`
    <figure class="chart">
      <figcaption><b>${title}</b><small>${period}</small></figcaption>
      <div class="plot" ref=${element} tabindex="0" role="slider" aria-label="${title} over time" aria-valuemin="0"
        aria-valuemax=${points.length - 1} aria-valuenow=${index} onKeyDown=${move} onBlur=${leave}
        aria-valuetext="${period}: ${lines.map((line) => `${line.label} ${valueOf(line)}`).join(", ")}" />
      <dl>
        ${lines.map((line) => html`
          <div>
            <dt><i class=${line.style} style=${{ color: `var(--${line.colour})` }} />${line.label}</dt>
            <dd>${valueOf(line)}</dd>
          </div>`)}
      </dl>
      ${children}
    </figure>`;
}
