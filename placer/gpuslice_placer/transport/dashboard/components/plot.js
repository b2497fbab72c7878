// The canvas of a chart, drawn by uPlot. That library is large, so only a page with a chart loads this module.
import { clock } from "../format.js";
import { addStyles } from "../ui.js";
import uPlot from "../vendor/uplot.js";

addStyles(new URL("../vendor/uplot.js", import.meta.url).href);

const HEIGHT = 190;
const FONT = "12px system-ui, sans-serif";
const DASHES = { dashed: [6, 4], dotted: [2, 3] };
const AREA_OPACITY = "30"; // In hexadecimal, to follow a colour such as #2455c3.
const darkScheme = matchMedia("(prefers-color-scheme: dark)");

// Returns uPlot's columns. A point covers its whole step, so it gets a vertex at both ends, and null makes a gap.
function columnsOf(points, step, lines) {
  const times = points.flatMap(({ at }) => [at, at + 0.999 * step]);
  return [times, ...lines.map(({ field }) => points.flatMap((point) => Array(2).fill(point[field] ?? null)))];
}

function timeLabel(at, tickSeconds) {
  const date = new Date(1000 * at);
  if (tickSeconds < 60) return date.toLocaleTimeString([], { hourCycle: "h23" });
  const isDay = tickSeconds >= 86400 || date.getHours() + date.getMinutes() === 0;
  return isDay ? date.toLocaleDateString([], { month: "short", day: "numeric" }) : clock(at);
}

// Draws the `lines` of a `Chart` in an element, and follows its width and the colour scheme.
// `onPoint` is given the index of the point under the mouse, or null.
export class Plot {
  #plot;
  #lines;
  #resizes;
  #redraw = () => this.#plot.redraw(false, true);

  constructor(element, lines, unit, onPoint) {
    // A canvas cannot use CSS variables, so they are read at each drawing.
    const colour = (name) => () => getComputedStyle(element).getPropertyValue(`--${name}`).trim();
    const axis = { font: FONT, stroke: colour("faint"), ticks: { show: false }, grid: { stroke: colour("line") } };
    axis.grid.width = 1;
    const series = lines.map((line) => ({
      stroke: colour(line.colour),
      fill: line.style === "area" ? () => colour(line.colour)() + AREA_OPACITY : undefined,
      dash: DASHES[line.style]?.map((length) => length * devicePixelRatio),
      width: 1.5,
      points: { show: false },
    }));
    const options = {
      width: element.clientWidth,
      height: HEIGHT,
      padding: [8, 24, 0, 0],
      legend: { show: false },
      cursor: { y: false, points: { show: false }, drag: { x: false } },
      scales: { y: { range: (_, __, most) => [0, 1.05 * Math.max(most ?? 0, unit.atLeast)] } },
      series: [{}, ...series],
      axes: [
        { ...axis, size: 28, space: 75, values: (_, ticks, __, ___, every) => ticks.map((at) => timeLabel(at, every)) },
        { ...axis, size: 66, incrs: unit.ticks, values: (_, ticks) => ticks.map((tick) => unit.format(tick)) },
      ],
      hooks: { setCursor: [({ cursor }) => cursor.event && onPoint(cursor.idx == null ? null : cursor.idx >> 1)] },
    };
    this.#lines = lines;
    this.#plot = new uPlot(options, columnsOf([], 0, lines), element);
    this.#resizes = new ResizeObserver(() => this.#plot.setSize({ width: element.clientWidth, height: HEIGHT }));
    this.#resizes.observe(element);
    darkScheme.addEventListener("change", this.#redraw);
  }

  show(points, step) {
    this.#plot.setData(columnsOf(points, step, this.#lines));
  }

  // Moves the cursor's line to a time, or hides it for null.
  pointAt(at) {
    this.#plot.cursor.event = null; // It tells the mouse's moves from these.
    this.#plot.setCursor({ left: at === null ? -10 : this.#plot.valToPos(at, "x"), top: 0 }, false);
  }

  destroy() {
    darkScheme.removeEventListener("change", this.#redraw);
    this.#resizes.disconnect();
    this.#plot.destroy();
  }
}
