// The page of one grant: its terms, why it is where it is, its devices, attempts, dependencies, notices and request.
import { Actions } from "../actions/actions.js";
import { GRANT_DIALOGS } from "../actions/grant.js";
import { useDetail } from "../components/detail.js";
import { Facts, pairs, Section, SubjectHeading } from "../components/facts.js";
import { GrantHistory } from "../components/grant_history.js";
import { GrantStatus, inWords, Status, secondsRun } from "../components/job_status.js";
import { GrantLink, HostLink, SweepLink } from "../components/links.js";
import { Loaded } from "../components/states.js";
import { Table } from "../components/table.js";
import { dateAndTime, duration, figure, size } from "../format.js";
import { html } from "../ui.js";

const timeOf = (at) => at && dateAndTime(at);

// A section with a table, which is left out if it has no rows. The rows keep their order, so their place is their key.
function TableSection({ title, columns, rows }) {
  return rows.length > 0 && html`
    <${Section} title=${title}>
      <${Table} label=${title} columns=${columns} rows=${rows} rowKey=${(row) => rows.indexOf(row)} />
    <//>`;
}

function factsOf({ explanation: { grant }, sweep, at }) {
  const { startedAt, endedAt, timeLimitSeconds, suspendedAt, suspendedSeconds, use } = grant;
  const isActive = grant.state === "active";
  const hasClock = isActive || grant.state === "suspended";
  const ranSeconds = secondsRun(grant, at);
  const traits = [grant.preemptible && "preemptible", grant.suspendable && "suspendable"].filter(Boolean);
  return [
    ["Id", grant.id],
    ["User", grant.user],
    ["Queue", grant.queue],
    ["Sweep", sweep && html`<${SweepLink} id=${sweep.id} name=${sweep.name} />`],
    ["Service", grant.service],
    ["State", grant.suspension ?? grant.state],
    ["Result", grant.result && inWords(grant.result)],
    ["Exit code", grant.exitCode],
    ["Priority", [grant.priority, ...traits].join(", ")],
    ["Place in line", grant.placeInLine],
    ["Submitted", timeOf(grant.createdAt)],
    [grant.state === "suspended" ? "Expected resume" : "Expected start", timeOf(grant.expectedStart)],
    ["Started", timeOf(startedAt)],
    ["Ended", timeOf(endedAt)],
    [endedAt ? "Ran" : "Has run", startedAt && (endedAt || hasClock) && duration(ranSeconds)],
    ["Suspended", timeOf(suspendedAt)],
    ["Past suspensions", suspendedSeconds > 0 && duration(suspendedSeconds)],
    ["Time limit", timeLimitSeconds && duration(timeLimitSeconds)],
    ["Time left", hasClock && timeLimitSeconds && duration(timeLimitSeconds - ranSeconds)],
    ["Deadline", timeOf(grant.deadline)],
    ["Last saved", timeOf(grant.checkpointedAt)],
    ["Times preempted", grant.preemptions > 0 && grant.preemptions],
    ["Peak on one GPU", use && size(use.peakMib)],
    ["Idle for", isActive && grant.freshness === "live" && use?.idleSeconds >= 60 && duration(use.idleSeconds)],
    ["Tags", pairs(grant.tags)],
  ];
}

const FILTER_COLUMNS = [
  { title: "Ruled out because", wide: true, cell: (filter) => filter.why },
  { title: "GPUs", numeric: true, cell: (filter) => figure(filter.gpus) },
];
const SCORE_COLUMNS = [
  { title: "Score", cell: (score) => score.name },
  { title: "Member", numeric: true, cell: (score) => score.member },
  { title: "Value", numeric: true, cell: (score) => figure(score.value) },
  { title: "Weight", numeric: true, cell: (score) => figure(score.weight) },
];

function Explanation({ explanation: { grant, summary, filters, nearest, help, scores } }) {
  const scoreKey = (score) => `${score.member} ${score.name}`;
  return html`
    <${Section} title="Explanation">
      <p class="lines">${grant.reason && html`<span class="badge">${grant.reason.code}</span> `}${summary}</p>
      ${grant.warnings.map(({ message }) => html`<p class="notice warn">${message}</p>`)}
      ${grant.neverAdmitted && html`<p class="notice warn">${grant.neverAdmitted}</p>`}
      ${filters.length > 0 && html`
        <${Table} label="Filters" columns=${FILTER_COLUMNS} rows=${filters} rowKey=${(filter) => filter.why} />`}
      ${nearest && html`<p><b>Nearest miss:</b> ${nearest}</p>`}
      ${help && html`<p><b>What would help:</b> ${help}</p>`}
      ${scores.length > 0 && html`
        <${Table} label="Scores" columns=${SCORE_COLUMNS} rows=${scores} rowKey=${scoreKey} />`}
    <//>`;
}

function describeDevice(device) {
  const growth = device.maxMemoryMib ? `, may grow to ${size(device.maxMemoryMib)}` : "";
  const resizing = device.resizeToMib ? `, being resized to ${size(device.resizeToMib)}` : "";
  return `GPU ${device.gpu}: ${size(device.memoryMib)}, ${device.migProfile ?? device.isolation}${growth}${resizing}`;
}

function deviceLines({ devices, suspendedDevices }) {
  const givenUp = suspendedDevices.map((device) => `To resume on ${describeDevice(device)}`);
  return [...devices.map(describeDevice), ...givenUp].map((line) => html`<div>${line}</div>`);
}

const SLOT_COLUMNS = [
  { title: "Host", cell: (slot) => html`<${HostLink} name=${slot.host} /> <small>${slot.role}</small>` },
  { title: "State", cell: (slot) => slot.state },
  { title: "Devices", wide: true, cell: deviceLines },
];

const ATTEMPT_COLUMNS = [
  { title: "Attempt", cell: (attempt) => attempt.name },
  { title: "Outcome", cell: (attempt) => html`<${Status} status=${attempt.status} />` },
];

// Returns a row for each attempt that was retried, and one for the present or last attempt.
function attemptsOf({ explanation: { grant }, earlierResults }) {
  if (!grant.attempts) return [];
  const statuses = [...earlierResults, grant.result ?? grant.state];
  return statuses.map((status, at) => ({ name: `${at + 1} of ${grant.retries + 1}`, status }));
}

const DEPENDENCY_COLUMNS = [
  {
    title: "Comes after",
    cell: ({ id, name, isSweep }) => html`<${isSweep ? SweepLink : GrantLink} id=${id} name=${name} />`,
  },
  { title: "Needs", cell: (dependency) => (dependency.needsSuccess ? "its success" : "any end") },
  { title: "Result", cell: ({ result }) => (result ? html`<${Status} status=${result} />` : "not yet known") },
];

const NOTICE_COLUMNS = [
  { title: "When", cell: (notice) => dateAndTime(notice.at) },
  { title: "Host", cell: (notice) => notice.host && html`<${HostLink} name=${notice.host} />` },
  { title: "Notice", wide: true, cell: ({ code, message }) => html`<span class="badge">${code}</span> ${message}` },
];

// The placer gives these in seconds, as in "5400.0s".
const DURATION_FIELDS = ["timeLimit", "ttl", "grace"];

// Returns a duration in the largest unit that needs no rounding, as in "90m".
function exactDuration(seconds) {
  const [per, unit] = [[86400, "d"], [3600, "h"], [60, "m"]].find(([each]) => seconds % each === 0) ?? [1, "s"];
  return `${seconds / per}${unit}`;
}

// Returns a request's fields as facts, under the names that they have in a request file.
function requestFacts(request, prefix = "") {
  const { roles = {}, order, ...fields } = request;
  const text = (key, value) => {
    if (DURATION_FIELDS.includes(key)) return exactDuration(parseFloat(value));
    if (Array.isArray(value)) return value.join(", ");
    return typeof value === "object" ? pairs(value) : String(value);
  };
  const snakeCase = (key) => key.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);
  const rolesInOrder = Object.entries(roles).sort(([, first], [, second]) => first.order - second.order);
  return [
    ...Object.entries(fields).map(([key, value]) => [prefix + snakeCase(key), text(key, value)]),
    ...rolesInOrder.flatMap(([name, role]) => requestFacts(role, `roles.${name}.`)),
  ];
}

function GrantDetail({ detail }) {
  const { grant } = detail.explanation;
  return html`
    <section class="panel">
      <${SubjectHeading} name=${grant.name} status=${html`<${GrantStatus} grant=${grant} />`}>
        <${Actions} detail=${detail} dialogs=${GRANT_DIALOGS} />
      <//>
      <${Facts} facts=${factsOf(detail)} />
    </section>
    <${Explanation} explanation=${detail.explanation} />
    ${grant.attempts > 0 && html`<${GrantHistory} id=${grant.id} />`}
    <div class="panels">
      <${TableSection} title="Slots" columns=${SLOT_COLUMNS} rows=${grant.slots} />
      <${TableSection} title="Attempts" columns=${ATTEMPT_COLUMNS} rows=${attemptsOf(detail)} />
      <${TableSection} title="Dependencies" columns=${DEPENDENCY_COLUMNS} rows=${grant.dependencies} />
      <${TableSection} title="Notices" columns=${NOTICE_COLUMNS} rows=${grant.notices} />
      <${Section} title="Request, as submitted"><${Facts} facts=${requestFacts(grant.request)} /><//>
    </div>`;
}

export function GrantPage({ address }) {
  const poll = useDetail("grant", address, (detail) => detail.explanation.grant.id);
  return html`<${Loaded} poll=${poll}>${(detail) => html`<${GrantDetail} detail=${detail} />`}<//>`;
}
