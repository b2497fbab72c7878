// The parts of a page about one thing: its heading, and its lists of named facts.
import { addStyles, html } from "../ui.js";

addStyles(import.meta.url);

// The name of a grant or a sweep, with its status. The children are the buttons of its actions.
export function SubjectHeading({ name, status, children }) {
  return html`<div class="subject"><h2><bdi>${name}</bdi> ${status}</h2>${children}</div>`;
}

// `facts` is a list of `[name, value]`. A fact whose value is absent, false or empty is left out.
export function Facts({ facts }) {
  const known = facts.filter(([, value]) => value || value === 0);
  return html`
    <dl class="facts">
      ${known.map(([name, value]) => html`<div key=${name}><dt>${name}</dt><dd>${value}</dd></div>`)}
    </dl>`;
}

export const Section = ({ title, children }) => html`
  <section class="panel" aria-label=${title}><h2>${title}</h2>${children}</section>`;

// Puts commas between elements, as `join` does between strings.
export const withCommas = (elements) => elements.flatMap((element, at) => (at ? [", ", element] : [element]));

// Returns a map, such as a grant's tags, as text.
export const pairs = (map) => Object.entries(map).map((pair) => pair.join("=")).sort().join(", ");
