// A booking in words: whose it is, what it holds and when, and the work that is in its way.
import { GrantLink, HostLink } from "../components/links.js";
import { dayAndTime, timeSpan } from "../days.js";
import { duration } from "../format.js";
import { addStyles, html } from "../ui.js";

addStyles(import.meta.url);

const MAX_NAMED = 4; // The most hosts that a line names.
const PERIODS = { 3600: "hour", 86400: "day", 604800: "week" };

// Returns the first few items, which are texts or elements, with separators between them.
function some(items, separator = ", ") {
  const more = items.length > MAX_NAMED ? ` and ${items.length - MAX_NAMED} more` : "";
  return [...items.slice(0, MAX_NAMED).flatMap((item, at) => (at ? [separator, item] : [item])), more];
}

const hostLink = (name) => html`<${HostLink} name=${name} />`;

export function ownerOf({ maintenance, user, queue }) {
  if (maintenance) return "maintenance";
  if (user && queue) return `${user} in ${queue}`;
  return user ?? `queue ${queue}`;
}

export function holdingOf({ gpus, models, hosts }) {
  const names = some(hosts).join("");
  if (gpus == null) return `All of ${names}`;
  const ofModels = models.length > 0 ? ` (${models.join(" or ")})` : "";
  return `${gpus} ${gpus === 1 ? "GPU" : "GPUs"}${ofModels}${hosts.length > 0 ? ` on ${names}` : ""}`;
}

function repeatsOf({ everySeconds, until, timeZone }) {
  const end = until == null ? "" : ` until ${dayAndTime(until)}`;
  return `Every ${PERIODS[everySeconds] ?? duration(everySeconds)}${end}, by the clocks of ${timeZone}`;
}

function Occurrence({ occurrence: { startsAt, endsAt, hosts } }) {
  const gpus = some(hosts.map((host) => [hostLink(host.name), ` GPU ${host.gpus.join(",")}`]), "; ");
  return html`<div>${timeSpan(startsAt, endsAt)} <small>${gpus}</small></div>`;
}

function InTheWay({ grants }) {
  const item = (work) => html`
    <li key=${work.id}>
      <${GrantLink} id=${work.id} name=${work.name} /> of <bdi>${work.user}</bdi>, on ${some(work.hosts.map(hostLink))},
      ${" "}${work.endsAt == null ? "with no time limit" : `until ${dayAndTime(work.endsAt)}`}
    </li>`;
  return html`
    <div class="notice warn in-the-way">
      This work is in the way. It is not preemptible, so it will not be ended for the booking:
      <ul>${grants.map(item)}</ul>
    </div>`;
}

// Shows an answer of GetBooking or CreateBooking.
export function BookingFacts({ booking }) {
  const fact = (name, value) => value && html`<dt>${name}</dt><dd>${value}</dd>`;
  return html`
    ${booking.problem && html`<p class="notice bad">It cannot be kept: ${booking.problem}</p>`}
    ${booking.inTheWay.length > 0 && html`<${InTheWay} grants=${booking.inTheWay} />`}
    <dl class="booking-facts">
      ${fact("For", ownerOf(booking))}
      ${fact("Holds", holdingOf(booking))}
      ${fact("Repeats", booking.everySeconds && repeatsOf(booking))}
      ${fact(
        booking.everySeconds && booking.state !== "over" ? "Next" : "When",
        booking.occurrences.map((each) => html`<${Occurrence} occurrence=${each} />`),
      )}
      ${fact("Note", booking.note)}
      ${fact("Made by", booking.configured ? "The placer's config" : booking.createdBy)}
    </dl>`;
}
