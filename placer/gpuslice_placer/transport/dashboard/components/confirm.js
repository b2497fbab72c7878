// The dialog that asks before a change is made, and a button that opens one.
import { refreshAll } from "../polling.js";
import { addStyles, html, useId, useLayoutEffect, useRef, useState } from "../ui.js";

addStyles(import.meta.url);

// Another page may show this one in a frame, as a screen on a wall does. It could then hide the frame and steer the
// user's clicks onto a button here. Every change goes through this dialog, which therefore makes none in a frame.
const IS_FRAMED = window.self !== window.top;

// The first click of a double click may have opened the dialog, with its button right under the pointer.
const ignoreRepeatedClick = (event) => event.detail > 1 && event.preventDefault();

// A modal dialog, open for as long as it is rendered. Its children say what will happen, and may hold named fields.
// `onConfirm(fields)` gets their values and makes the call. If that throws, the dialog stays open and shows why.
// `onClose()` is called when the change is made, or the user has backed out.
export function ConfirmDialog({ title, confirmLabel, danger, onConfirm, onClose, children }) {
  const dialog = useRef();
  const titleId = useId();
  const [busy, setBusy] = useState(false);
  const [problem, setProblem] = useState("");
  useLayoutEffect(() => dialog.current.showModal(), []);

  async function submit(event) {
    event.preventDefault();
    if (busy) return;
    if (IS_FRAMED) return setProblem("Nothing can be changed from inside another page. Open the dashboard by itself.");
    setBusy(true);
    setProblem("");
    try {
      await onConfirm(Object.fromEntries(new FormData(event.target)));
      dialog.current?.close();
    } catch (error) {
      // A call that got no answer may still have arrived.
      setProblem(error.code === null ? `${error.message} The change may or may not have been made.` : error.message);
    }
    setBusy(false);
    refreshAll();
  }

  // The button that backs out comes first, so that it has the focus in a dialog with no fields.
  return html`
    <dialog ref=${dialog} class="confirm" aria-labelledby=${titleId} onClose=${onClose}>
      <form onSubmit=${submit}>
        <h2 id=${titleId}>${title}</h2>
        ${children}
        ${problem && html`<p class="notice bad" role="alert">${problem}</p>`}
        <div class="buttons">
          <button type="button" onClick=${() => dialog.current.close()}>Go back</button>
          <button class=${danger ? "danger" : "primary"} aria-disabled=${busy} onClick=${ignoreRepeatedClick}>
            ${confirmLabel}
          </button>
        </div>
      </form>
    </dialog>`;
}

// A button with the text `label`, which opens a `ConfirmDialog` with the other properties.
export function ConfirmButton({ label, ...dialog }) {
  const [open, setOpen] = useState(false);
  return html`
    <button type="button" aria-haspopup="dialog" onClick=${() => setOpen(true)}>${label}</button>
    ${open && html`<${ConfirmDialog} confirmLabel=${label} ...${dialog} onClose=${() => setOpen(false)} />`}`;
}
