// The page of one host: its facts, its GPUs with their processes, and the grants on it.
import { Actions } from "../actions/actions.js";
import { HOST_DIALOGS } from "../actions/host.js";
import { useDetail } from "../components/detail.js";
import { Facts, pairs, Section, SubjectHeading } from "../components/facts.js";
import { silenceOf } from "../components/freshness.js";
import { jobColumns } from "../components/job_list.js";
import { GrantLink } from "../components/links.js";
import { Loaded } from "../components/states.js";
import { Table } from "../components/table.js";
import { dateAndTime, figure, size } from "../format.js";
import { html } from "../ui.js";
import { HostPanel } from "./gpus.js";

function HostStatus({ detail: { host, draining } }) {
  const troubles = [silenceOf(host), host.cordoned && (draining ? "draining" : "cordoned")].filter(Boolean);
  if (!troubles.length) return html`<span class="badge good">up</span>`;
  return html`<span class="badge bad">${troubles.join(", ")}</span>`;
}

function factsOf(host) {
  return [
    ["Note", host.note],
    ["Work is stopped at", host.drainBy && dateAndTime(host.drainBy)],
    ["GPUs", figure(host.gpus.length)],
    ["CPUs not granted", `${figure(host.freeCpus)} of ${figure(host.cpus)}`],
    ["RAM not granted", `${size(host.freeMemoryMib)} of ${size(host.memoryMib)}`],
    ["Driver", host.driverVersion],
    ["Agent", host.agentVersion],
    ["Slurm node", host.slurmNode],
    ["Labels", pairs(host.labels)],
    ["Cached models", host.cachedModels.join(", ")],
  ];
}

function Grants({ detail: { grants, at } }) {
  const [name, status, , ...times] = jobColumns("running", at);
  const columns = [name, { title: "User", cell: ({ grant }) => grant.user }, status, ...times];
  const rows = grants.map((grant) => ({ grant }));
  return html`
    <${Section} title="Grants">
      ${rows.length
        ? html`<${Table} label="Grants" columns=${columns} rows=${rows} rowKey=${({ grant }) => grant.id} />`
        : html`<p class="faint">No grant is on this host.</p>`}
    <//>`;
}

// The processes of a GPU whose figures are unknown may be long gone, so they are left out.
function Processes({ detail: { host, grants } }) {
  const grantOfSlot = new Map(grants.flatMap((grant) => grant.slots.map((slot) => [slot.id, grant])));
  const holder = ({ slot }) => {
    const grant = grantOfSlot.get(slot);
    return grant ? html`<${GrantLink} id=${grant.id} name=${grant.name} />` : (slot ?? "outside any slot");
  };
  const columns = [
    { title: "Process", cell: (process) => process.pid },
    { title: "GPU", cell: (process) => process.gpu },
    { title: "User", cell: (process) => process.user },
    { title: "Grant", cell: holder },
    { title: "Memory", numeric: true, cell: (process) => size(process.memoryMib) },
  ];
  const rows = host.gpus
    .filter((gpu) => gpu.freshness !== "unknown")
    .flatMap((gpu) => gpu.processes.map((process) => ({ ...process, gpu: gpu.index })));
  return rows.length > 0 && html`
    <${Section} title=${host.freshness === "live" ? "Processes" : "Processes, as last heard"}>
      <${Table} label="Processes" columns=${columns} rows=${rows} rowKey=${({ gpu, pid }) => `${gpu} ${pid}`} />
    <//>`;
}

function HostDetail({ detail }) {
  const { host } = detail;
  // `HostPanel` draws from a page of the overview, and this is one that has only this host.
  const largestGpuMib = Math.max(0, ...host.gpus.map((gpu) => gpu.usableMib ?? 0));
  const page = { ...detail, fitting: [], totals: { largestGpuMib } };
  return html`
    <section class="panel">
      <${SubjectHeading} name=${host.name} status=${html`<${HostStatus} detail=${detail} />`}>
        <${Actions} detail=${detail} dialogs=${HOST_DIALOGS} />
      <//>
      <${Facts} facts=${factsOf(host)} />
    </section>
    <${HostPanel} page=${page} host=${host} holdings=${detail.holdings} />
    <${Grants} detail=${detail} />
    <${Processes} detail=${detail} />`;
}

export function HostPage({ address }) {
  const poll = useDetail("host", address, (detail) => detail.host.name);
  return html`<${Loaded} poll=${poll}>${(detail) => html`<${HostDetail} detail=${detail} />`}<//>`;
}
