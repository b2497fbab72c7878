// How figures that are not live are shown. The placer gives each a `freshness`: live, old or unknown.
import { dateAndTime } from "../format.js";
import { addStyles, html } from "../ui.js";

addStyles(import.meta.url);

// A host falls silent within seconds, so today's times are given to the second.
export function moment(at) {
  const date = new Date(1000 * at);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? date.toLocaleTimeString([], { hourCycle: "h23" }) : dateAndTime(at);
}

// Returns a host's state with when it was last heard, or null while it reports on time.
export function silenceOf(host) {
  if (host.freshness === "live") return null;
  const heard = host.lastHeardAt ? `last heard ${moment(host.lastHeardAt)}` : "not heard since the placer started";
  return `${host.freshness === "old" ? "silent" : "down"}, ${heard}`;
}

export const OldMark = () => html` <span class="badge warn">old</span>`;

// The warnings of an answer. Their texts count seconds, so only a new kind of warning is announced to a screen reader.
export function Warnings({ warnings }) {
  return warnings.map(({ code, message }) => html`
    <p key=${code} class="notice warn" data-warning=${code}>
      <strong role="alert">Warning:</strong> ${message}
    </p>`);
}
