// Shortcuts of a single key.
import { useLayoutEffect } from "../ui.js";

// Calls `actions[key]` when that key is pressed, unless the user is typing in a field or answering a dialog.
export function useKeys(actions) {
  useLayoutEffect(() => {
    function press(event) {
      if (event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(actions, event.key)) return;
      if (event.target.matches("input, select, textarea") || document.querySelector("dialog[open]")) return;
      event.preventDefault();
      actions[event.key]();
    }
    addEventListener("keydown", press);
    return () => removeEventListener("keydown", press);
  });
}
