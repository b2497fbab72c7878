// The controls above a report: choices that are kept in the address, and the button that downloads its CSV.
import { changeAddress } from "../address.js";
import { call } from "../placer.js";
import { addStyles, html, useState } from "../ui.js";

addStyles(import.meta.url);

// A report reads the history, so it is asked for less often than other views, and may take longer.
export const REPORT_POLLING = { everyMs: 60_000, patienceMs: 20_000 };
const KEEP_DOWNLOAD_MS = 60_000; // A browser may read the file some time after the click.

// A menu for the address's `field`. `choices` is a list of pairs of a value and its text.
export function Choice({ title, field, value, choices }) {
  return html`
    <label>
      ${title}${" "}
      <select value=${value} onChange=${(event) => changeAddress({ [field]: event.target.value })}>
        ${choices.map(([each, text]) => html`<option key=${each} value=${each}>${text}</option>`)}
      </select>
    </label>`;
}

function save(text, fileName) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv;charset=utf-8" }));
  Object.assign(document.createElement("a"), { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), KEEP_DOWNLOAD_MS);
}

// `request` is an `ExportReportRequest`. The placer writes the file, with the code that `gpuslice report` uses.
export function ReportControls({ request, fileName, children }) {
  const [busy, setBusy] = useState(false);
  const [problem, setProblem] = useState("");

  async function download() {
    if (busy) return;
    setBusy(true);
    setProblem("");
    try {
      save((await call("ExportReport", request)).csv, fileName);
    } catch (error) {
      setProblem(`Nothing was downloaded. ${error.message}`);
    }
    setBusy(false);
  }

  return html`
    <div class="buttons report-controls">
      ${children}
      <button aria-disabled=${busy} onClick=${download}>Download CSV</button>
    </div>
    ${problem && html`<p class="notice bad" role="alert">${problem}</p>`}`;
}
