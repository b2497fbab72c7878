// A table that turns into one card for each row where it is too narrow for its columns.
import { addStyles, classes, html } from "../ui.js";

addStyles(import.meta.url);

// With more columns than this, a table needs a wider place before it stops being cards.
const FEW_COLUMNS = 5;

// `label` names the table for screen readers. `rowKey(row)` identifies a row from one refresh to the next, so that
// focus and selection stay with it. A column is `{title, cell(row), numeric, wide}`: a numeric one is aligned to the
// right, and a wide one holds sentences or a bar. The first column heads the card, which leaves out empty cells.
export function Table({ label, columns, rows, rowKey }) {
  const kind = (column) => classes(column.numeric && "numeric", column.wide && "wide");
  const cell = (column, row) => {
    const content = column.cell(row);
    return html`
      <td role="cell" class=${kind(column)} data-title=${column.title}>${content === "" ? null : content}</td>`;
  };
  // The roles are spelled out because a browser may drop them from a table that is not displayed as one.
  return html`
    <div class=${classes("table", columns.length > FEW_COLUMNS && "many-columns")}>
      <table role="table" aria-label=${label}>
        <thead>
          <tr role="row">
            ${columns.map((column) => html`<th role="columnheader" class=${kind(column)}>${column.title}</th>`)}
          </tr>
        </thead>
        <tbody>
          ${rows.map((row) => html`<tr role="row" key=${rowKey(row)}>${columns.map((each) => cell(each, row))}</tr>`)}
        </tbody>
      </table>
    </div>`;
}
