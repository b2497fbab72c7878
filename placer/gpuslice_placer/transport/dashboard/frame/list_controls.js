// The filter and the pager of a view that lists a part of the overview.
import { changeAddress } from "../address.js";
import { figure } from "../format.js";
import { html, useRef } from "../ui.js";
import { useKeys } from "./keys.js";

const MAX_FILTER_LENGTH = 256;
const MAX_OFFSET = 10 ** 9;

// Returns the request to GetOverview for a list, within the placer's limits, whatever was pasted or put in the address.
export function listRequest({ part, limit, fields }, address) {
  // Text that is copied from a table or a chat comes with tabs and invisible characters.
  const words = (address.filter ?? "").replace(/\p{Cf}/gu, "").replace(/[\p{C}\p{Z}]+/gu, " ").trim();
  const offset = Math.min(MAX_OFFSET, Math.max(0, parseInt(address.offset) || 0));
  return { part, limit, offset, filter: [...words].slice(0, MAX_FILTER_LENGTH).join(""), ...fields?.(address) };
}

export function Filter({ text = "" }) {
  const field = useRef();
  const hasHistoryEntry = useRef(false);
  useKeys({ "/": () => (field.current.focus(), field.current.select()) });

  // All that is typed in one go is one step in the browser's history.
  function type(event) {
    changeAddress({ filter: event.target.value, offset: 0 }, { replace: hasHistoryEntry.current });
    hasHistoryEntry.current = true;
  }

  return html`
    <input id="filter" ref=${field} type="search" value=${text} maxlength=${MAX_FILTER_LENGTH} aria-label="Filter"
      aria-keyshortcuts="/" placeholder="Filter: host, model, user, grant, tag, rack=r1" onInput=${type}
      onBlur=${() => (hasHistoryEntry.current = false)}
      onKeyDown=${(event) => ["Escape", "Enter"].includes(event.key) && event.target.blur()} />`;
}

export function Pager({ page, limit }) {
  const { offset, matching } = page ?? { offset: 0, matching: 0 };
  const last = Math.min(matching, offset + limit);
  const previous = () => offset > 0 && changeAddress({ offset: Math.max(0, offset - limit) });
  const next = () => last < matching && changeAddress({ offset: last });
  useKeys({ p: previous, n: next });
  return html`
    <span id="pager">
      <button id="previous" aria-label="Previous page" aria-keyshortcuts="p" aria-disabled=${offset === 0}
        onClick=${previous}>‹</button>
      <span id="range">${last > 0 && `${figure(offset + 1)} to ${figure(last)} of ${figure(matching)}`}</span>
      <button id="next" aria-label="Next page" aria-keyshortcuts="n" aria-disabled=${last === matching}
        onClick=${next}>›</button>
    </span>`;
}
