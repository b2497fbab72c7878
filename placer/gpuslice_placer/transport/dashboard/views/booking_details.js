// The dialog with the details of one booking, from which its owner or an admin can delete it.
import { ConfirmButton } from "../components/confirm.js";
import { CloseButton, Modal } from "../components/modal.js";
import { Loaded } from "../components/states.js";
import { call } from "../placer.js";
import { usePoll } from "../polling.js";
import { useIdentity } from "../session.js";
import { html } from "../ui.js";
import { BookingFacts } from "./booking_facts.js";

const REFRESH_MS = 10_000;

// Says whether a deletion is worth offering. The placer checks the right again.
function mayDelete(identity, booking) {
  if (!identity?.httpApi || identity.role === "viewer" || booking.configured) return false;
  if (identity.role === "admin") return true;
  return booking.user === identity.user && (!identity.host || booking.hosts.join() === identity.host);
}

export function BookingDetails({ name, onClose }) {
  const identity = useIdentity();
  const poll = usePoll("GetBooking", { name }, { everyMs: REFRESH_MS });

  async function remove() {
    await call("DeleteBooking", { name });
    onClose();
  }

  return html`
    <${Modal} title="Booking ${name}" onClose=${onClose}>
      <${Loaded} poll=${poll}>${(booking) => html`<${BookingFacts} booking=${booking} />`}<//>
      <div class="buttons">
        <${CloseButton}>Close<//>
        ${poll.data && mayDelete(identity, poll.data) && html`
          <${ConfirmButton} label="Delete" title="Delete the booking ${name}?" danger onConfirm=${remove}>
            <p>
              ${poll.data.everySeconds ? "All of its repeats go with it. " : ""}Work that runs on its GPUs goes on.
            </p>
          <//>`}
      </div>
    <//>`;
}
