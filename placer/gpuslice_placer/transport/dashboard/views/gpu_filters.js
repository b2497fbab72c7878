// The GPUs view's own filters: where a size would fit, and which hosts have an idle grant. The placer applies both.
import { changeAddress } from "../address.js";
import { useKeys } from "../frame/keys.js";
import { addStyles, html, useRef } from "../ui.js";

addStyles(import.meta.url);

// Returns the GiB in a text such as "20", "0,5" or "20 GiB", or null if it is no size that a GPU could have.
export function gibOf(text = "") {
  const number = /^\s*(\d{1,4}(?:[.,]\d{0,2})?|[.,]\d{1,2})\s*(?:g|gi|gib)?\s*$/i.exec(text)?.[1];
  return Number(number?.replace(",", ".")) || null;
}

// Returns the fields that these filters add to the request to GetOverview.
export function gpuFilterFields(address) {
  const gib = gibOf(address.fits);
  return { fits: gib ? `${gib}GiB` : undefined, idle: Boolean(address.idle) };
}

// Returns the sentence for an empty list, if these filters are in use.
export function whyNoGpus(address) {
  const gib = gibOf(address.fits);
  const wanted = [gib && `room for ${gib} GiB`, address.idle && "an idle grant"].filter(Boolean);
  return wanted.length ? `No ${address.filter ? "matching " : ""}host has ${wanted.join(" and ")}.` : null;
}

export function GpuFilters({ address }) {
  const field = useRef();
  const toggleIdle = () => changeAddress({ idle: address.idle ? "" : "1", offset: 0 });
  useKeys({ f: () => (field.current.focus(), field.current.select()), i: toggleIdle });
  const isInvalid = /[^\s0.,]/.test(address.fits ?? "") && !gibOf(address.fits);

  // Only a size's first character adds a step to the browser's history.
  const type = (event) => changeAddress({ fits: event.target.value, offset: 0 }, { replace: Boolean(address.fits) });

  return html`
    <div class="buttons gpu-filters">
      <label>
        Where would${" "}
        <input id="fits" ref=${field} value=${address.fits ?? ""} inputmode="decimal" maxlength="12" autocomplete="off"
          aria-keyshortcuts="f" aria-invalid=${isInvalid} aria-describedby="fits-problem" onInput=${type}
          onKeyDown=${(event) => ["Escape", "Enter"].includes(event.key) && event.target.blur()} />
        ${" "}GiB fit?
      </label>
      <button id="idle" aria-pressed=${Boolean(address.idle)} aria-keyshortcuts="i" onClick=${toggleIdle}>
        Idle grants
      </button>
      <span id="fits-problem" class="bad note" role="status">${isInvalid && "Give a number of GiB, such as 20."}</span>
    </div>`;
}
