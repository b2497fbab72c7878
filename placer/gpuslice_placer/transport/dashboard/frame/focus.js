// Keeps the keyboard's focus on an element that a refresh moves, as when the rows of a list change order.
// Preact keeps such an element, but a browser takes the focus from anything that is inserted anew.
import { options } from "../vendor/preact.js";

export function keepFocusThroughRenders() {
  options.debounceRendering = (renderChanges) => queueMicrotask(() => {
    const focused = document.activeElement;
    renderChanges();
    if (document.activeElement === document.body && focused.isConnected) focused.focus({ preventScroll: true });
  });
}
