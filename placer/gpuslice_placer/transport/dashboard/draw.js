// Bars that are divided into slices, as for a GPU's memory or a queue's quota, and the legend that explains them.
import { addStyles, classes, html } from "./ui.js";

addStyles(import.meta.url);

// A slice with no label has the hue of the samples in draw.css.
const LEGEND_HUE = 250;

// Returns the hue that a name always has. Those around red are left out, since red is for trouble.
export function hue(name) {
  if (!name) return LEGEND_HUE;
  return 90 + ([...name].reduce((sum, each) => (sum * 31 + each.codePointAt(0)) % 9973, 7) % 230);
}

const asPercent = (share) => `${(100 * share).toFixed(2)}%`;

export const Bar = ({ kind, children }) => html`<div class=${classes("bar", kind)}>${children}</div>`;

// A part of a `Bar`. `start` and `length` are shares of the bar, and `filled` is a share of the slice. `label` and the
// children are written on it, and `words` describe it in full. Other properties become its attributes, and one
// with `href` is a link.
export function Slice({ kind, label = "", words, start, length, filled = 0, children, ...attributes }) {
  const style = { left: asPercent(start), width: asPercent(length), "--hue": hue(label) };
  return html`
    <${attributes.href ? "a" : "div"} class=${classes("slice", kind)} style=${style}
      role=${attributes.href ? null : "img"} title=${words} aria-label=${words} ...${attributes}>
      <i style=${{ width: asPercent(Math.min(1, filled)) }} /><bdi>${label}${children}</bdi>
    <//>`;
}

// Explains slices by samples, since words such as "dark" hold in only one colour scheme.
// An entry is `{text, kind, filled}`, and the last two are those of a `Slice`. The children follow as a remark.
export function Legend({ entries, children }) {
  const entry = ({ text, kind, filled = 0 }) => html`
    <span>
      <span class=${classes("sample", kind)} aria-hidden="true"><i style=${{ width: asPercent(filled) }} /></span>
      ${text}
    </span>`;
  return html`<p class="legend">${entries.map(entry)}${children && html`<span>${children}</span>`}</p>`;
}
