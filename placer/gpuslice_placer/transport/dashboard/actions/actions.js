// The buttons of the actions that the placer offers to the caller. Each opens a dialog that asks first.
import { useIdentity } from "../session.js";
import { html, useState } from "../ui.js";

// `dialogs` maps an action's name to `{label, Dialog}`. A dialog is given `onClose`, the latest `detail`, and `shown`,
// which is the detail as it was when the button was pressed. It stays open even if its action is no longer offered,
// so that a refusal can be read.
export function Actions({ detail, dialogs }) {
  const [open, setOpen] = useState(null);
  const offered = useIdentity()?.httpApi ? Object.keys(dialogs).filter((name) => detail.actions.includes(name)) : [];
  const button = (name) => html`
    <button key=${name} aria-haspopup="dialog" onClick=${() => setOpen({ name, shown: detail })}>
      ${dialogs[name].label}
    </button>`;
  return html`
    <div class="buttons actions">${offered.map(button)}</div>
    ${open && html`
      <${dialogs[open.name].Dialog} shown=${open.shown} detail=${detail} onClose=${() => setOpen(null)} />`}`;
}
