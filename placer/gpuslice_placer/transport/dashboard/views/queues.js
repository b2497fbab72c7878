// The view of the queues: what each may use, what it uses, and who uses it.
import { Table } from "../components/table.js";
import { Bar, Legend, Slice } from "../draw.js";
import { figure } from "../format.js";
import { html } from "../ui.js";

const LEGEND = [{ text: "quota" }, { text: "in use", filled: 1 }, { text: "borrowed", kind: "borrowed" }];

// All bars have one scale, on which `most` GPUs fill a bar.
function UseBar({ queue, most }) {
  const quota = queue.quota ?? queue.used;
  return html`
    <${Bar}>
      ${quota > 0 && html`
        <${Slice} words="${figure(queue.used - queue.borrowed)} of its quota" start=${0} length=${quota / most}
          filled=${queue.used / quota} />`}
      ${queue.borrowed > 0 && html`
        <${Slice} kind="borrowed" words="${figure(queue.borrowed)} borrowed" start=${quota / most}
          length=${queue.borrowed / most} />`}
    <//>`;
}

// Returns each queue's depth in the tree, by name. The placer lists a parent before its children.
function depthsOf(queues) {
  const depths = new Map();
  for (const queue of queues) depths.set(queue.name, (depths.get(queue.parent) ?? -1) + 1);
  return depths;
}

function usersOf(queue) {
  return queue.users.filter((user) => user.used).map((user) => `${user.name} ${figure(user.used)}`).join(", ");
}

// The queue's name, over its quota for each model of GPU that has one.
function nameAndModels(queue, depth) {
  const line = ({ model, used, quota, limit }) => html`
    <div class="faint">
      ${model}: ${figure(used)} used, quota ${figure(quota)}${limit != null && `, limit ${figure(limit)}`}
    </div>`;
  return html`<div style=${{ paddingLeft: `${depth}em` }}>${queue.name}${queue.models.map(line)}</div>`;
}

export function Queues({ page }) {
  const depths = depthsOf(page.queues);
  const most = Math.max(1, ...page.queues.map((queue) => Math.max(queue.used, queue.quota ?? 0)));
  const number = (title, field) => ({ title, numeric: true, cell: (queue) => figure(queue[field]) });
  const columns = [
    { title: "Queue", cell: (queue) => nameAndModels(queue, depths.get(queue.name)) },
    { title: "GPUs", wide: true, cell: (queue) => html`<${UseBar} queue=${queue} most=${most} />` },
    number("Quota", "quota"),
    number("Limit", "limit"),
    number("Weight", "weight"),
    number("Fair share", "fairShare"),
    number("Used", "used"),
    number("Borrowed", "borrowed"),
    number("Waiting", "waiting"),
    number("Waiting GPUs", "waitingGpus"),
    { title: "Who", cell: usersOf },
  ];
  return html`
    <section class="panel">
      <${Table} label="Queues" columns=${columns} rows=${page.queues} rowKey=${(queue) => queue.name} />
    </section>
    <${Legend} entries=${LEGEND}>
      Waiting leaves out requests that are held, as for their turn in a sweep.
    <//>`;
}
