// The view of each host's GPUs, with what is granted on them and what is really used.
import { href } from "../address.js";
import { HostHeading } from "../components/host_heading.js";
import { Problems } from "../components/states.js";
import { tagTexts } from "../components/tags.js";
import { Bar, Legend, Slice } from "../draw.js";
import { figure, size } from "../format.js";
import { addStyles, classes, html, useState } from "../ui.js";
import { describeIdle, GpuMarks, holderOf, HostNotes, Room } from "./gpu_notes.js";

addStyles(import.meta.url);

const LEGEND = [
  { text: "granted" },
  { text: "really used", filled: 1 },
  { text: "outside any slot", kind: "outside" },
  { text: "idle MIG instance", kind: "standing" },
  { text: "noisy neighbour", kind: "noisy" },
  { text: "idle grant", kind: "idle" },
  { text: "use unknown", kind: "unknown" },
];

const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);

// Identifies a holding from one refresh to the next, so that the focus stays on it.
const keyOf = (held) => JSON.stringify([held.gpu, held.user, held.name, held.migStart]);

function describeUse(held) {
  if (held.freshness === "unknown") return `has ${size(held.memoryMib)}, and its use is unknown`;
  const busy = held.utilization == null ? "" : `, ${held.utilization}% of the SMs`;
  const use = `${size(held.usedMib)} of ${size(held.memoryMib)}${busy}`;
  return held.freshness === "old" ? `used ${use} when last heard` : `uses ${use}`;
}

function describe(held, holder) {
  const facts = [describeUse(held), describeIdle(holder), ...tagTexts(holder?.tags)].filter(Boolean).join("; ");
  return `${held.name} of ${held.user}, ${held.migProfile ?? held.isolation}: ${facts}. ${held.noisy ?? ""}`;
}

// A MIG instance lies at its own slices. Other holdings, and memory that no slot covers, are stacked from the left.
// The bar's length is to scale, and the fleet's largest GPU fills the row.
function GpuBar({ page, gpu, holdings, onFocusHolding }) {
  const migSlices = Math.max(0, ...gpu.migProfiles.map((profile) => profile.slices));
  const usableMib = gpu.usableMib || sum(gpu.migInstances.map((instance) => instance.memoryMib)) || 1;
  const idleInstances = gpu.migInstances
    .filter((instance) => migSlices && instance.slices && !holdings.some((held) => held.migStart === instance.start))
    .map((instance) => html`
      <${Slice} key=${instance.start} kind="standing" label=${instance.profile} words="An idle ${instance.profile}"
        start=${instance.start / migSlices} length=${instance.slices / migSlices} />`);

  let stacked = 0;
  const granted = holdings.map((held) => {
    const isInstance = migSlices && held.migSlices;
    const start = isInstance ? held.migStart / migSlices : stacked;
    const length = isInstance ? held.migSlices / migSlices : held.memoryMib / usableMib;
    stacked += length;
    const holder = holderOf(page, held);
    const idle = describeIdle(holder);
    return html`
      <${Slice} key=${keyOf(held)} kind=${classes(held.noisy && "noisy", idle && "idle")} label=${held.name}
        words=${describe(held, holder)} start=${start} length=${length} filled=${held.usedMib / (held.memoryMib || 1)}
        href=${held.grantId && href({ view: "grant", id: held.grantId })}
        tabindex="0" onFocus=${() => onFocusHolding(keyOf(held))} onBlur=${() => onFocusHolding(null)}>
        <small> ${held.user}${idle && ` · ${idle}`}</small>
      <//>`;
  });

  const outside = gpu.outsideMib > 0 && !gpu.migEnabled && html`
    <${Slice} kind="outside" words="${size(gpu.outsideMib)} outside any slot" start=${stacked}
      length=${gpu.outsideMib / usableMib} />`;
  const scale = usableMib > 1 ? usableMib / (page?.totals.largestGpuMib || usableMib) : 1;
  return html`
    <div class="to-scale" style=${{ width: `${100 * scale}%` }}>
      <${Bar} kind=${gpu.freshness}>${idleInstances}${granted}${outside}<//>
    </div>`;
}

// A GPU without grants is called idle only while its figures are live.
const WITHOUT_MODE = { live: "idle", old: "was idle", unknown: "no grants" };

function modeOf(gpu) {
  if (gpu.loan) return "lent";
  return gpu.allocator === "slurm" ? "Slurm" : (gpu.mode ?? WITHOUT_MODE[gpu.freshness]);
}

// Returns the text beside a GPU's bar: its mode, its used and granted memory, and how busy its SMs are.
function summary(gpu, holdings) {
  const grantedMib = sum(holdings.map((held) => held.memoryMib));
  if (gpu.freshness === "unknown") return `${modeOf(gpu)} · use unknown`;
  if (!grantedMib && !gpu.usedMib) return modeOf(gpu);
  const memory = `${gpu.usedMib == null ? "?" : figure(gpu.usedMib / 1024, 0)}/${figure(grantedMib / 1024, 0)} GiB`;
  return [modeOf(gpu), memory, gpu.utilization != null && `${gpu.utilization}%`].filter(Boolean).join(" · ");
}

function GpuRow({ page, host, gpu, holdings, onFocusHolding }) {
  return html`
    <div class="gpu">
      <span class="faint">${gpu.index}</span>
      <${GpuBar} page=${page} gpu=${gpu} holdings=${holdings} onFocusHolding=${onFocusHolding} />
      <span class="faint summary"><${Room} gpu=${gpu} /> ${summary(gpu, holdings)}</span>
      <${GpuMarks} page=${page} host=${host} gpu=${gpu} />
    </div>`;
}

function problemsOf(host, holdings) {
  const ofGpus = host.gpus.flatMap((gpu) => {
    const texts = [gpu.problem, ...gpu.migInstances.map((instance) => instance.problem)];
    return texts.filter(Boolean).map((text) => `GPU ${gpu.index}: ${text}`);
  });
  const noisy = holdings.filter((held) => held.noisy).map((held) => `GPU ${held.gpu}, ${held.name}: ${held.noisy}`);
  return [...host.problems, ...ofGpus, ...noisy];
}

// One host with a bar for each GPU. The holding that has the focus is described below them.
// `page` is the overview that the host is from.
export function HostPanel({ page, host, holdings }) {
  const [focusedKey, setFocusedKey] = useState(null);
  const focused = holdings.find((held) => keyOf(held) === focusedKey);
  return html`
    <section class="panel host">
      <${HostHeading} host=${host} />
      ${host.gpus.map((gpu) => html`
        <${GpuRow} key=${gpu.index} gpu=${gpu} holdings=${holdings.filter((held) => held.gpu === gpu.index)}
          page=${page} host=${host} onFocusHolding=${setFocusedKey} />`)}
      <${HostNotes} page=${page} host=${host} holdings=${holdings} />
      <${Problems} texts=${problemsOf(host, holdings)} />
      <p class="faint note detail">${focused && describe(focused, holderOf(page, focused))}</p>
    </section>`;
}

export function Gpus({ page }) {
  const holdingsOn = (host) => page.holdings.filter((held) => held.host === host.name);
  return html`
    <div class="panels">
      ${page.hosts.map((host) => html`
        <${HostPanel} key=${host.name} page=${page} host=${host} holdings=${holdingsOn(host)} />`)}
    </div>
    <${Legend} entries=${LEGEND}>
      Bars are to scale. Beside each: what is free, used/granted memory, and how busy the SMs are.
    <//>`;
}
