// The form that makes a booking. The placer first tries it in a dry run, and the user confirms what that shows.
import { ConfirmDialog } from "../components/confirm.js";
import { CloseButton, Modal } from "../components/modal.js";
import { timeZone } from "../days.js";
import { figure } from "../format.js";
import { call } from "../placer.js";
import { useIdentity } from "../session.js";
import { addStyles, html, useLayoutEffect, useRef, useState } from "../ui.js";
import { BookingFacts } from "./booking_facts.js";

addStyles(import.meta.url);

const OWNERS = { user: "A user", queue: "A queue", maintenance: "Maintenance" };
const REPEATS = { "": "Never", day: "Every day", week: "Every week", "2w": "Every two weeks" };

const options = (texts) => Object.entries(texts).map(([value, text]) => html`<option value=${value}>${text}</option>`);
const Field = ({ title, ...input }) => html`<label>${title}<input autocomplete="off" ...${input} /></label>`;

// Returns the form's `CreateBookingRequest`. Times go as they were typed, with the browser's zone, so that the placer's
// rules for daylight saving hold as they do for the command.
function requestOf(form) {
  const typed = [...new FormData(form)].map(([key, value]) => [key, value.trim()]).filter(([, value]) => value);
  const { owner, gpus, models, hosts, ...texts } = Object.fromEntries(typed);
  const list = (text = "") => text.split(",").map((item) => item.trim()).filter(Boolean);
  return {
    ...texts,
    maintenance: owner === "maintenance",
    gpus: gpus && Number(gpus),
    models: list(models),
    hosts: list(hosts),
    timeZone: timeZone(),
  };
}

// An admin books for anyone, or for nobody.
function AdminsOwnerFields({ identity }) {
  const [owner, setOwner] = useState("user");
  return html`
    <label>
      For<select name="owner" onChange=${(event) => setOwner(event.target.value)}>${options(OWNERS)}</select>
    </label>
    ${owner === "user" && html`<${Field} title="User" name="user" defaultValue=${identity.user} required />`}
    ${owner !== "maintenance" && html`
      <${Field} title=${owner === "user" ? "Queue that pays" : "Queue"} name="queue" list="booking-queues"
        required=${owner === "queue"} />
      <datalist id="booking-queues">${identity.queues.map((name) => html`<option value=${name} />`)}</datalist>`}`;
}

// Anyone else books for themselves, in a queue that has a `max_booking`.
function UsersOwnerFields({ identity: { maxBooking, defaultQueue } }) {
  const others = Object.keys(maxBooking).filter((name) => name !== defaultQueue).sort();
  const names = Object.hasOwn(maxBooking, defaultQueue) ? [defaultQueue, ...others] : others;
  const option = (name) => html`
    <option value=${name}>${name}: up to ${figure(maxBooking[name])} GPU-hours booked ahead</option>`;
  return html`<label class="whole-row">Queue<select name="queue">${names.map(option)}</select></label>`;
}

function RepeatFields({ needsEnd }) {
  const [every, setEvery] = useState("");
  return html`
    <label>
      Repeats<select name="every" onChange=${(event) => setEvery(event.target.value)}>${options(REPEATS)}</select>
    </label>
    ${every && html`<${Field} title="Last day" name="until" type="date" required=${needsEnd} />`}`;
}

// `start` is the time to suggest, such as 2027-01-05T14:00. `onBooked(booking)` is called once it is made.
export function BookingForm({ start, onBooked, onClose }) {
  const identity = useIdentity();
  const isAdmin = identity.role === "admin";
  const [problem, setProblem] = useState("");
  const [tried, setTried] = useState(null); // The request and the answer of a dry run that has passed.
  const notice = useRef();
  useLayoutEffect(() => void notice.current?.scrollIntoView({ block: "nearest" }), [problem]);

  async function tryIt(event) {
    event.preventDefault();
    const request = requestOf(event.target);
    setProblem("");
    try {
      setTried({ request, booking: await call("CreateBooking", { ...request, dryRun: true }) });
    } catch (error) {
      setProblem(error.message);
    }
  }

  return html`
    <${Modal} title="Book GPUs" onClose=${onClose}>
      <form onSubmit=${tryIt}>
        <div class="booking-fields">
          <${Field} title="Name" name="name" required />
          <${Field} title="GPUs" name="gpus" type="number" min="1" max="1000000" defaultValue="1"
            placeholder="All of the hosts" />
          <label class="whole-row">
            Start, in ${timeZone()}<input name="from" type="datetime-local" defaultValue=${start} required />
          </label>
          <${Field} title="Length (2h, 3d)" name="for" defaultValue="2h" required />
          <${Field} title="Note" name="note" />
          <${Field} title="Models" name="models" placeholder="Any" />
          <${Field} title="Hosts" name="hosts" placeholder=${identity.host ?? "Any"} />
          <${isAdmin ? AdminsOwnerFields : UsersOwnerFields} identity=${identity} />
          <${RepeatFields} needsEnd=${!isAdmin} />
        </div>
        ${problem && html`<p ref=${notice} class="notice bad" role="alert">${problem}</p>`}
        <div class="buttons"><${CloseButton}>Close<//><button class="primary">Review</button></div>
      </form>
      ${tried && html`
        <${ConfirmDialog} title="Book ${tried.booking.name}?" confirmLabel="Book" onClose=${() => setTried(null)}
          onConfirm=${async () => onBooked(await call("CreateBooking", tried.request))}>
          <${BookingFacts} booking=${tried.booking} />
          ${!tried.booking.maintenance && html`<p>Booked hours are charged whether they are used or not.</p>`}
        <//>`}
    <//>`;
}
