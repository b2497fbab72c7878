// The dialog that cancels a sweep.
import { ConfirmDialog } from "../components/confirm.js";
import { figure } from "../format.js";
import { call } from "../placer.js";
import { html } from "../ui.js";

function Cancel({ shown, detail, onClose }) {
  const { id, name, user } = shown.sweep;
  const { pending = 0, ...others } = detail.sweep.states;
  const running = Object.values(others).reduce((sum, count) => sum + count, 0);
  return html`
    <${ConfirmDialog} title="Cancel this sweep?" confirmLabel="Cancel the sweep" danger onClose=${onClose}
      onConfirm=${() => call("CancelSweep", { name: id })}>
      <p>
        Every live job of <bdi>${user}</bdi>'s sweep <b><bdi>${name}</bdi></b> (${id}) ends as cancelled:${" "}
        ${figure(running)} running and ${figure(pending)} waiting.
      </p>
      <p>Running jobs lose any work that is not saved. Jobs that have ended keep their results.</p>
    <//>`;
}

export const SWEEP_DIALOGS = { cancel: { label: "Cancel", Dialog: Cancel } };
