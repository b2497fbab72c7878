// A week of bookings. It is a grid of days and hours, or a list of days where that would leave no room for the words.
import { addDays, clockHours, dayName, hoursIn, isoDay, isoHour, seconds, timeOfDay } from "../days.js";
import { figure } from "../format.js";
import { inLanes, laneCount } from "../lanes.js";
import { addStyles, classes, html } from "../ui.js";
import { holdingOf, ownerOf } from "./booking_facts.js";

addStyles(import.meta.url);

const SHORTEST_ENTRY_HOURS = 1; // A shorter occurrence is drawn this long, so that it can be read and pressed.
const MAX_LANES = 3; // A week with more bookings side by side is always a list.
const MARKED_HOURS = [0, 3, 6, 9, 12, 15, 18, 21];
const SUGGESTED_HOUR = 9;

const shareOfDay = (hours) => `${((100 * hours) / 24).toFixed(2)}%`;

// Returns the parts of the occurrences that lie in a day, in lanes. They are placed by what the clocks show, so that
// one axis of hours holds for all days, even the one on which the clocks change.
function entriesOf(day, bookings) {
  const [dayStart, dayEnd] = [seconds(day), seconds(addDays(day, 1))];
  const entries = bookings.flatMap((booking) => booking.occurrences
    .filter(({ startsAt, endsAt }) => startsAt < dayEnd && endsAt > dayStart)
    .map(({ startsAt, endsAt }) => {
      const start = Math.max(startsAt, dayStart);
      const from = Math.min(clockHours(start), 24 - SHORTEST_ENTRY_HOURS);
      const to = Math.max(endsAt < dayEnd ? clockHours(endsAt) : 24, from + SHORTEST_ENTRY_HOURS);
      const hours = `${timeOfDay(start)} to ${endsAt < dayEnd ? timeOfDay(endsAt) : "24:00"}`;
      return { booking, start, from, to, hours: start === dayStart && endsAt >= dayEnd ? "All day" : hours };
    }));
  return inLanes(entries).sort((one, other) => one.start - other.start);
}

function Entry({ entry: { booking, from, to, hours, lane, lanes }, onOpen }) {
  const place = { "--top": shareOfDay(from), "--height": shareOfDay(to - from), "--lane": lane, "--lanes": lanes };
  const what = `${holdingOf(booking)} for ${ownerOf(booking)}`;
  return html`
    <button class=${classes("entry", booking.maintenance && "maintenance", booking.problem && "broken")} style=${place}
      aria-haspopup="dialog" title="${booking.name}, ${hours}, ${what}" onClick=${() => onOpen(booking.name)}>
      <span>
        <b><bdi>${booking.name}</bdi>${booking.problem && " cannot be kept"}</b>${" "}
        <span class="hours">${hours}</span> <span>${what}</span>
      </span>
    </button>`;
}

function Day({ day, entries, now, onOpen, onBook }) {
  const isOver = seconds(addDays(day, 1)) <= now;
  const isToday = !isOver && seconds(day) <= now;
  const mayBook = onBook && !isOver;

  // A press on a free hour is a shortcut for the mouse. The button in the heading does the same for everyone.
  function bookHour({ target, currentTarget, offsetY }) {
    if (mayBook && target === currentTarget) onBook(isoHour(day, Math.floor((24 * offsetY) / target.offsetHeight)));
  }

  return html`
    <div class=${classes("week-day", isToday && "today")} role="group" aria-label=${dayName(day)}
      data-day=${isoDay(day)}>
      <div class="day-heading">
        <h3 aria-current=${isToday ? "date" : null}>
          ${dayName(day)} ${hoursIn(day) !== 24 && html`<small>has ${figure(hoursIn(day))} hours</small>`}
        </h3>
        ${mayBook && html`
          <button aria-label="Book on ${dayName(day)}" aria-haspopup="dialog"
            onClick=${() => onBook(isoHour(day, SUGGESTED_HOUR))}>+</button>`}
      </div>
      <div class=${classes("entries", mayBook && "bookable")} onClick=${bookHour}>
        ${entries.map((entry) => html`
          <${Entry} key="${entry.booking.name} ${entry.start}" entry=${entry} onOpen=${onOpen} />`)}
        ${isToday && html`<span class="now" style=${{ top: shareOfDay(clockHours(now)) }} />`}
      </div>
    </div>`;
}

// `onOpen(name)` is called for a booking that is pressed. `onBook(start)`, if given, gets text like 2027-01-05T14:00.
export function Week({ monday, bookings, ...forDays }) {
  const days = Array.from({ length: 7 }, (_, count) => addDays(monday, count))
    .map((day) => ({ day, entries: entriesOf(day, bookings) }));
  const fitsGrid = days.every(({ entries }) => laneCount(entries) <= MAX_LANES);
  return html`
    <div class="panel week">
      <div class=${classes("week-days", fitsGrid && "fits-grid")}>
        <div class="week-hours faint" aria-hidden="true">
          ${MARKED_HOURS.map((hour) => html`<span>${String(hour).padStart(2, "0")}:00</span>`)}
        </div>
        ${days.map((each) => html`<${Day} key=${isoDay(each.day)} ...${each} ...${forDays} />`)}
      </div>
    </div>`;
}
