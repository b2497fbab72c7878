// The view of the links between each host's GPUs, as `nvidia-smi topo -m` shows them.
import { HostHeading } from "../components/host_heading.js";
import { Legend } from "../draw.js";
import { figure } from "../format.js";
import { addStyles, html } from "../ui.js";

addStyles(import.meta.url);

const LEGEND = [{ text: "NVLink", kind: "nvlink" }, { text: "PCIe switches only", kind: "near" }];

function kindOf(link) {
  if (link.startsWith("NV")) return "nvlink";
  return ["PIX", "PXB"].includes(link) ? "near" : null;
}

// A matrix cannot become cards, so one that is too wide scrolls, which needs the focus on a keyboard.
function Matrix({ host }) {
  const row = (gpu) => html`
    <tr key=${gpu.index}>
      <th scope="row">${gpu.index}</th>
      ${gpu.links.map((link) => html`<td class=${kindOf(link)}>${link}</td>`)}
      <td>${figure(gpu.numa)}</td>
    </tr>`;
  const titles = ["GPU", ...host.gpus.map((gpu) => gpu.index), "NUMA"];
  return html`
    <div class="scrolls" tabindex="0" role="group" aria-label="Links of ${host.name}">
      <table class="matrix">
        <thead><tr>${titles.map((title) => html`<th scope="col">${title}</th>`)}</tr></thead>
        <tbody>${host.gpus.map(row)}</tbody>
      </table>
    </div>`;
}

export function Links({ page }) {
  const panel = (host) => html`
    <section key=${host.name} class="panel"><${HostHeading} host=${host} /><${Matrix} host=${host} /></section>`;
  return html`<div class="panels">${page.hosts.map(panel)}</div><${Legend} entries=${LEGEND} />`;
}
