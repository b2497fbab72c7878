// What every component is written with: Preact, its hooks, and `html`, a template tag that builds Preact's elements.
// A value in such a template becomes text or an attribute and never markup, so users' text stays text.
import htm from "./vendor/htm.js";
import { h } from "./vendor/preact.js";

export { createContext, Fragment, render } from "./vendor/preact.js";
export * from "./vendor/preact-hooks.js";

export const html = htm.bind(h);

// Loads the stylesheet that has a module's name and lies beside it. Call it as `addStyles(import.meta.url)`.
export function addStyles(moduleUrl) {
  const href = moduleUrl.replace(/\.js$/, ".css");
  document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
}

// Joins class names, leaving out those that are false or empty.
export const classes = (...names) => names.filter(Boolean).join(" ");
