// What a host's panel says beside and below its bars: free memory, fits, cordons, bookings, idle grants and tags.
import { OldMark } from "../components/freshness.js";
import { GrantLink } from "../components/links.js";
import { Tags, tagTexts } from "../components/tags.js";
import { dateAndTime, duration } from "../format.js";
import { html } from "../ui.js";

// Both figures are rounded down, so that a request for what is shown as free is not too large.
const wholeGib = (mib) => Math.floor(mib / 1024).toLocaleString("en");

export function Room({ gpu }) {
  const old = gpu.freshness === "old" && html`<${OldMark} />`;
  if (gpu.usableMib == null) return html`<span class="room">size unknown${old}</span>`;
  const free = gpu.freeMib == null || gpu.freshness === "unknown" ? "?" : wholeGib(gpu.freeMib);
  return html`<span class="room"><b>${free}</b> of ${wholeGib(gpu.usableMib)} GiB free${old}</span>`;
}

// Returns the grant or Slurm job that has a holding.
export function holderOf(page, held) {
  return page?.holders.find(({ name, user }) => name === held.name && user === held.user);
}

export const describeIdle = (holder) => (holder?.idleSeconds ? `idle for ${duration(holder.idleSeconds)}` : "");

function describeBooking(booked, now) {
  const owner = booked.maintenance ? "maintenance" : booked.user ?? `the queue ${booked.queue}`;
  const start = booked.startsAt > now ? ` from ${dateAndTime(booked.startsAt)}` : "";
  return `booked for ${owner} (${booked.booking})${start} until ${dateAndTime(booked.endsAt)}`;
}

// A booking of all of a host's GPUs is noted once below them, and not under each.
const holdsAll = (booked, host) => booked.gpus.length > 1 && booked.gpus.length === host.gpus.length;

const bookingsOn = (page, host) => page?.booked.filter((each) => each.host === host.name) ?? [];

// The badges under a GPU's bar, which say whether its free memory can be had.
export function GpuMarks({ page, host, gpu }) {
  const fits = page?.fitting.some((each) => each.name === host.name && each.gpus.includes(gpu.index));
  const booked = bookingsOn(page, host).find((each) => each.gpus.includes(gpu.index) && !holdsAll(each, host));
  if (!fits && !booked && !gpu.cordoned) return null;
  return html`
    <div class="marks">
      ${fits && html`<span class="badge good fits">fits here</span>`}
      ${gpu.cordoned && html`<span class="badge bad">cordoned${gpu.note && ` (${gpu.note})`}</span>`}
      ${booked && html`<span class="badge warn">${describeBooking(booked, page.at)}</span>`}
    </div>`;
}

const HolderName = ({ holder }) =>
  (holder.grantId ? html`<${GrantLink} id=${holder.grantId} name=${holder.name} />` : holder.name);

// The lines below a host's bars. Grants with the same tags, as a sweep's jobs often are, share a line.
export function HostNotes({ page, host, holdings }) {
  const holders = [...new Set(holdings.map((held) => holderOf(page, held)))].filter(Boolean);
  const tagged = holders.filter((holder) => tagTexts(holder.tags).length);
  const byTags = Map.groupBy(tagged, (holder) => JSON.stringify(tagTexts(holder.tags)));
  const booked = bookingsOn(page, host).find((each) => holdsAll(each, host));
  return html`
    ${booked && html`<p class="warn note">All its GPUs are ${describeBooking(booked, page.at)}.</p>`}
    ${host.drainBy != null && html`<p class="bad note">It is drained by force on ${dateAndTime(host.drainBy)}.</p>`}
    ${holders.filter(describeIdle).map((holder) => html`
      <p class="note idle-grant" key=${holder.grantId ?? holder.name}>
        <${HolderName} holder=${holder} /> of ${holder.user} <span class="badge warn">${describeIdle(holder)}</span>
      </p>`)}
    ${[...byTags].map(([key, group]) => html`
      <p class="note" key=${key}>
        ${group.map((holder, at) => html`${at > 0 && ", "}<${HolderName} holder=${holder} />`)}
        <${Tags} tags=${group[0].tags} />
      </p>`)}`;
}
