// A modal dialog that confirms nothing, in the look of the one that does.
import "./confirm.js";
import { addStyles, html, useId, useLayoutEffect, useRef } from "../ui.js";

addStyles(import.meta.url);

// It is open for as long as it is rendered. `onClose()` is called on Escape, or when a `CloseButton` in it is pressed.
export function Modal({ title, onClose, children }) {
  const dialog = useRef();
  const titleId = useId();
  useLayoutEffect(() => {
    const opener = document.activeElement;
    dialog.current.showModal();
    // A browser gives the focus back if a dialog is closed, but not if it is removed. The page is inert until then.
    return () => queueMicrotask(() => opener.focus());
  }, []);
  return html`
    <dialog ref=${dialog} class="confirm modal" aria-labelledby=${titleId} onClose=${onClose}>
      <h2 id=${titleId}>${title}</h2>
      ${children}
    </dialog>`;
}

export function CloseButton({ children }) {
  return html`<button type="button" onClick=${(event) => event.target.closest("dialog").close()}>${children}</button>`;
}
