// Starts a new page at its top, and puts one that Back or Forward returns to where it was left.
// The browser cannot do that itself, since the page's data arrive later, and until then it is too short.
import { useLayoutEffect } from "../ui.js";

const USER_INPUTS = ["wheel", "keydown", "pointerdown"];
const positions = new Map(); // By `entryId`.
let wanted = null; // The position that waits for the page to grow.

// Returns the id of the present entry in the browser's history. An entry gets it when it is first asked for.
function entryId() {
  if (!history.state) history.replaceState(Math.random(), "");
  return history.state;
}

function scrollToWanted() {
  if (wanted === null) return;
  scrollTo(0, wanted);
  if (scrollY >= wanted - 1) wanted = null;
}

history.scrollRestoration = "manual";
new ResizeObserver(scrollToWanted).observe(document.body);
addEventListener("scroll", () => wanted === null && positions.set(entryId(), scrollY));
for (const input of USER_INPUTS) addEventListener(input, () => (wanted = null), { passive: true });

// Sets the scroll position whenever `pageKey` changes.
export function useScrollPosition(pageKey) {
  useLayoutEffect(() => {
    wanted = positions.get(entryId()) ?? 0;
    scrollToWanted();
  }, [pageKey]);
}
