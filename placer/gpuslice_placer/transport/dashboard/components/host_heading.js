// The heading of a host's panel: its name, what is wrong with it, its models of GPU and its labels.
import { html } from "../ui.js";
import { silenceOf } from "./freshness.js";
import { HostLink } from "./links.js";

export function HostHeading({ host }) {
  const models = new Set(host.gpus.map((gpu) => gpu.model));
  const labels = Object.entries(host.labels).map((pair) => pair.join("=")).sort();
  const facts = [...models, ...labels, host.simulated && "simulated"].filter(Boolean).join(" · ");
  const state = [silenceOf(host), host.cordoned && "cordoned", host.note].filter(Boolean).join(", ");
  return html`
    <h2>
      <${HostLink} name=${host.name} /> ${state && html`<span class="badge bad">${state}</span>`}${" "}
      <small>${facts}</small>
    </h2>`;
}
