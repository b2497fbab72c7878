// The view of the bookings: a calendar of one week, in the browser's time zone.
// The address's `week` is a day of that week, and its `booking` names the one whose details are open.
import { changeAddress } from "../address.js";
import { Loaded } from "../components/states.js";
import { addDays, dayOf, isoDay, isoHour, mondayOf, parseDay, seconds, timeZone } from "../days.js";
import { useKeys } from "../frame/keys.js";
import { usePoll } from "../polling.js";
import { useIdentity } from "../session.js";
import { addStyles, html, useState } from "../ui.js";
import { BookingDetails } from "./booking_details.js";
import { BookingForm } from "./booking_form.js";
import { Week } from "./booking_week.js";

addStyles(import.meta.url);

const REFRESH_MS = 10_000;
const WEEK_TITLE = new Intl.DateTimeFormat([], { day: "numeric", month: "short", year: "numeric" });

// Returns why the caller can book nothing, or null if they can.
function whyNoBooking(identity) {
  if (!identity.httpApi) return "The dashboard only reads, since the placer's config lacks http_api: true.";
  if (identity.role === "viewer") return "A viewer can see bookings, but make none.";
  if (identity.role === "admin" || Object.keys(identity.maxBooking).length > 0) return null;
  return "Only an admin can book for you, since none of your queues has a max_booking.";
}

function nextWholeHour(now) {
  const date = new Date(1000 * (now + 3600));
  return isoHour(date, date.getHours());
}

export function Bookings({ page, address }) {
  const identity = useIdentity();
  const [formStart, setFormStart] = useState(null); // The form is open while it has a start to suggest.
  const now = page?.at ?? seconds(new Date());
  const monday = mondayOf(parseDay(address.week) ?? dayOf(now));
  const week = { since: seconds(monday), until: seconds(addDays(monday, 7)) };
  const poll = usePoll("ListBookings", week, { everyMs: REFRESH_MS });

  const previous = () => changeAddress({ week: isoDay(addDays(monday, -7)) });
  const next = () => changeAddress({ week: isoDay(addDays(monday, 7)) });
  useKeys({ p: previous, n: next });

  const refusal = identity && whyNoBooking(identity);
  const mayBook = identity && !refusal;
  // Text of this form sorts by time. A booking from the past would be charged for hours that nobody can use.
  const book = (start) => setFormStart([start, nextWholeHour(now)].sort().at(-1));
  const showBooked = (booking) => {
    setFormStart(null);
    changeAddress({ week: isoDay(mondayOf(dayOf(booking.occurrences[0].startsAt))) });
  };

  return html`
    <div class="buttons week-controls">
      <button aria-label="Previous week" aria-keyshortcuts="p" onClick=${previous}>‹</button>
      <button onClick=${() => changeAddress({ week: "" })}>This week</button>
      <button aria-label="Next week" aria-keyshortcuts="n" onClick=${next}>›</button>
      <h2 aria-live="polite">${WEEK_TITLE.formatRange(monday, addDays(monday, 6))}</h2>
      ${mayBook && html`
        <button class="primary" aria-haspopup="dialog" onClick=${() => book(isoHour(monday, 9))}>Book GPUs</button>`}
    </div>
    <${Loaded} poll=${poll}>${({ bookings }) => html`
      <${Week} monday=${monday} bookings=${bookings} now=${now} onBook=${mayBook && book}
        onOpen=${(booking) => changeAddress({ booking })} />`}
    <//>
    <p class="faint">Times are in your time zone, ${timeZone()}. ${refusal}</p>
    ${formStart && html`
      <${BookingForm} start=${formStart} onBooked=${showBooked} onClose=${() => setFormStart(null)} />`}
    ${address.booking && html`
      <${BookingDetails} key=${address.booking} name=${address.booking}
        onClose=${() => changeAddress({ booking: "" })} />`}`;
}
