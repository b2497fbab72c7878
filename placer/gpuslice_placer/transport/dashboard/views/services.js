// The view of the services and their replicas.
import { GrantLink, HostLink } from "../components/links.js";
import { Problems } from "../components/states.js";
import { Table } from "../components/table.js";
import { html } from "../ui.js";

const gpuLink = ({ host, gpu }) => html`<${HostLink} name=${host} />:${gpu}${" "}`;

const COLUMNS = [
  { title: "Replica", cell: (replica) => html`<${GrantLink} id=${replica.grantId} name=${replica.name} />` },
  { title: "State", cell: (replica) => replica.state },
  { title: "GPUs", cell: (replica) => replica.gpus.map(gpuLink) },
  { title: "Endpoint", wide: true, cell: (replica) => replica.endpoint },
  { title: "Note", wide: true, cell: (replica) => replica.message },
];

function ServicePanel({ service }) {
  const { name, state, ready, wanted, revision, user, replicas } = service;
  return html`
    <section class="panel">
      <h2>${name} <small>${state} · ${ready} of ${wanted} ready · revision ${revision} · ${user}</small></h2>
      <p class="note">${service.scalingReason}</p>
      <${Problems} texts=${[service.problem]} />
      ${replicas.length > 0 && html`
        <${Table} label="Replicas of ${name}" columns=${COLUMNS} rows=${replicas} rowKey=${(each) => each.grantId} />`}
    </section>`;
}

export function Services({ page }) {
  return html`
    <div class="panels">
      ${page.services.map((service) => html`<${ServicePanel} key=${service.name} service=${service} />`)}
    </div>`;
}
