// The view of the day plan: what each GPU is to run, and when it is booked, over the next 24 hours.
import { href } from "../address.js";
import { GrantLink, HostLink } from "../components/links.js";
import { Problems } from "../components/states.js";
import { dayAndTime, timeSpan } from "../days.js";
import { hue, Legend } from "../draw.js";
import { clock } from "../format.js";
import { inLanes, laneCount } from "../lanes.js";
import { addStyles, classes, html, useState } from "../ui.js";

addStyles(import.meta.url);

const DAY_S = 86400;
const QUARTER_HOUR_S = 900; // Every time zone is a whole number of these from UTC.
const SHORTEST_BLOCK_S = 1200; // A shorter block is drawn this long, so that it can be seen and pointed at.
const MAX_LEFT_OUT = 50;
const KINDS = {
  running: "running work",
  planned: "planned job",
  service: "service",
  booked: "booking",
  maintenance: "maintenance",
};
const LEGEND = Object.entries(KINDS).map(([kind, text]) => ({ kind, text }));

const shareOfDay = (seconds) => `${((100 * seconds) / DAY_S).toFixed(2)}%`;

// Returns the link to the page that tells more of a block. A replica that is yet to be made has no grant.
function linkOf({ kind, name, grantId }) {
  if (grantId) return href({ view: "grant", id: grantId });
  return href(kind === "service" ? { view: "services", filter: name } : { view: "bookings", booking: name });
}

// Returns the moments of the next 24 hours at which the clocks show a multiple of three hours.
function markedHours(now) {
  const first = Math.ceil(now / QUARTER_HOUR_S) * QUARTER_HOUR_S;
  return Array.from({ length: DAY_S / QUARTER_HOUR_S }, (_, step) => new Date(1000 * (first + step * QUARTER_HOUR_S)))
    .filter((date) => date.getMinutes() === 0 && date.getHours() % 3 === 0)
    .map((date) => ({ at: date / 1000, minor: date.getHours() % 6 !== 0 }));
}

// Returns the words that follow a block's name. The plan cuts blocks off at both of its ends.
function describe(block, now) {
  const start = block.start > now ? dayAndTime(block.start) : "now";
  let when = `${start} to ${dayAndTime(block.end)}`;
  if (block.end >= now + DAY_S) when = `${start} to beyond the plan's 24 hours`;
  else if (block.start > now) when = timeSpan(block.start, block.end);
  return `${KINDS[block.kind]} on GPU ${block.gpus.join(", ")}, from ${when}`;
}

// Returns a GPU's blocks in lanes. Each has a `key` that leaves out its times, which move with every refresh.
function blocksOn(gpu, blocks, now) {
  const counts = new Map();
  return inLanes(blocks.filter((block) => block.gpus.includes(gpu)).map((block) => {
    const name = `${gpu} ${block.kind} ${block.grantId ?? block.name}`;
    counts.set(name, (counts.get(name) ?? 0) + 1);
    const from = Math.min(block.start - now, DAY_S - SHORTEST_BLOCK_S);
    const to = Math.max(block.end - now, from + SHORTEST_BLOCK_S);
    return { ...block, key: `${name} ${counts.get(name)}`, from, to };
  }));
}

function Block({ block, now, onFocus }) {
  const words = `${block.name}: ${describe(block, now)}`;
  const place = { left: shareOfDay(block.from), width: shareOfDay(block.to - block.from), "--lane": block.lane };
  return html`
    <div class="slice ${block.kind}" style=${{ ...place, "--hue": hue(block.name) }} role="img" tabindex="0"
      title=${words} aria-label=${words} onFocus=${onFocus}
      onKeyDown=${(event) => event.key === "Enter" && location.assign(linkOf(block))}><bdi>${block.name}</bdi></div>`;
}

function HostPlan({ host, blocks, now }) {
  const [chosenKey, choose] = useState(null);
  const rows = host.gpus.map((gpu) => ({ gpu, placed: blocksOn(gpu, blocks, now) }));
  const chosen = rows.flatMap((row) => row.placed).find((block) => block.key === chosenKey);
  const hours = markedHours(now).map(({ at, minor }) => ({
    text: clock(at),
    mark: { class: classes("hour", minor && "minor"), style: { left: shareOfDay(at - now) } },
  }));
  const row = ({ gpu, placed }) => html`
    <div key=${gpu} class="gpu-day" role="group" aria-label="GPU ${gpu}">
      <span class="faint">${gpu}</span>
      <div class="bar" style=${{ "--lanes": laneCount(placed) }}>
        ${hours.map(({ mark }) => html`<span ...${mark} />`)}
        ${placed.map((block) => html`
          <${Block} key=${block.key} block=${block} now=${now} onFocus=${() => choose(block.key)} />`)}
      </div>
    </div>`;
  return html`
    <section class="panel day">
      <h2><${HostLink} name=${host.name} /></h2>
      <div class="gpu-day axis" aria-hidden="true">
        <span />
        <div>${hours.map(({ text, mark }) => html`<span ...${mark}>${text}</span>`)}</div>
      </div>
      ${rows.map(row)}
      ${chosen && html`
        <p class="chosen"><a href=${linkOf(chosen)}><bdi>${chosen.name}</bdi></a>: ${describe(chosen, now)}</p>`}
    </section>`;
}

export function DayPlan({ page: { plan } }) {
  const blocks = [...plan.bookings, ...plan.blocks];
  const unnamed = plan.leftOut.length - MAX_LEFT_OUT;
  const problems = [
    ...plan.leftOut.slice(0, MAX_LEFT_OUT).map(({ grantId, name, reason }) => html`
      <${GrantLink} id=${grantId} name=${name} /> is left out: ${reason.message}`),
    unnamed > 0 && `And ${unnamed} more. \`gpuslice plan\` lists all that are left out.`,
    ...plan.shortfall.map((each) => `${each.service} has no room for ${each.replicas} replicas at ${clock(each.at)}.`),
  ];
  return html`
    ${plan.hosts.map((host) => html`
      <${HostPlan} key=${host.name} host=${host} now=${plan.at}
        blocks=${blocks.filter((block) => block.host === host.name)} />`)}
    <${Problems} texts=${problems} />
    <${Legend} entries=${LEGEND}>
      A job's or service's hue comes from its name.${!plan.planning && " Planning is off, so jobs go by fair order."}
    <//>`;
}
