// The view of the requests that wait, each with its reason.
import { GrantLink } from "../components/links.js";
import { Table } from "../components/table.js";
import { duration } from "../format.js";
import { html } from "../ui.js";

function why({ reason }) {
  return reason && html`<span class="badge">${reason.code}</span> ${reason.message}`;
}

export function Waiting({ page }) {
  const columns = [
    { title: "Request", cell: (grant) => html`<${GrantLink} id=${grant.id} name=${grant.name} />` },
    { title: "User", cell: (grant) => grant.user },
    { title: "Queue", cell: (grant) => grant.queue },
    { title: "Priority", numeric: true, cell: (grant) => grant.priority },
    { title: "Waited", numeric: true, cell: (grant) => duration(page.at - grant.createdAt) },
    { title: "Starts", cell: (grant) => grant.expectedStart && `in ${duration(grant.expectedStart - page.at)}` },
    { title: "Why", wide: true, cell: why },
  ];
  return html`
    <section class="panel">
      <${Table} label="Waiting requests" columns=${columns} rows=${page.waiting} rowKey=${(grant) => grant.id} />
    </section>`;
}
