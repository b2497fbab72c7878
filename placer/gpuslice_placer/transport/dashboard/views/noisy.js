// The view of the grants that take more than their share of a GPU.
import { GrantLink, HostLink } from "../components/links.js";
import { Table } from "../components/table.js";
import { html } from "../ui.js";

// A Slurm job has no grant.
const holder = ({ grantId, name }) => (grantId ? html`<${GrantLink} id=${grantId} name=${name} />` : name);

const COLUMNS = [
  { title: "Grant", cell: holder },
  { title: "User", cell: (held) => held.user },
  { title: "Where", cell: (held) => html`<${HostLink} name=${held.host} /> GPU ${held.gpu}` },
  { title: "What it takes", wide: true, cell: (held) => held.noisy },
];

const keyOf = (held) => JSON.stringify([held.host, held.gpu, held.user, held.name]);

export function Noisy({ page }) {
  return html`
    <section class="panel">
      <${Table} label="Noisy neighbours" columns=${COLUMNS} rows=${page.holdings} rowKey=${keyOf} />
    </section>`;
}
