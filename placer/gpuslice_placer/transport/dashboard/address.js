// The page's state, which is kept after the # of its address: `view`, and such fields as `id`, `filter` and `offset`.
// So every page has a link of its own, and Back and Forward work.
import { keepToken } from "./session.js";
import { signInWithCode } from "./signing.js";
import { useEffect, useState } from "./ui.js";

const NAVIGATED_EVENT = "gpuslice-navigated";

const read = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

// Returns the link to a page, such as `href({ view: "host", id: "dgx" })`. Empty fields are left out.
export function href(fields) {
  return `#${new URLSearchParams(Object.entries(fields).filter(([, value]) => value))}`;
}

// Goes to the page with these fields. With `replace`, the step is not added to the browser's history.
export function go(fields, { replace = false } = {}) {
  if (href(fields) === href(read())) return;
  history[replace ? "replaceState" : "pushState"](null, "", href(fields));
  dispatchEvent(new Event(NAVIGATED_EVENT));
}

// Changes some fields of the present page's address, and keeps the others.
export const changeAddress = (changes, options) => go({ ...read(), ...changes }, options);

// Signs in with the address's code or token, if it has one, and takes that out of the address and the history.
function takeSecret() {
  const { code, token, ...fields } = read();
  if (code === undefined && token === undefined) return;
  history.replaceState(null, "", href(fields));
  if (code === undefined) keepToken(token);
  else signInWithCode(code);
}

takeSecret();
addEventListener("hashchange", () => {
  takeSecret();
  dispatchEvent(new Event(NAVIGATED_EVENT));
});

// Returns the address's fields, all as strings, and renders the component again when they change.
export function useAddress() {
  const [, setHash] = useState(location.hash);
  useEffect(() => {
    const update = () => setHash(location.hash);
    update();
    addEventListener(NAVIGATED_EVENT, update);
    return () => removeEventListener(NAVIGATED_EVENT, update);
  }, []);
  return read();
}
