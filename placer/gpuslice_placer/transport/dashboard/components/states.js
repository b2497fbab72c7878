// What a view shows in place of its data: that there are none, that they are on their way, or why they did not come.
import { html } from "../ui.js";

export const Empty = ({ children }) => html`<p class="empty">${children}</p>`;

// Lists problems, each as a line in the colour of trouble.
export const Problems = ({ texts }) => texts.filter(Boolean).map((text) => html`<p class="bad note">${text}</p>`);

export function Pending({ error }) {
  if (!error) return html`<p class="empty" aria-busy="true">Loading…</p>`;
  return html`<${Empty}>${error.code === null ? "This cannot be shown until the placer answers." : error.message}<//>`;
}

// Renders a result of `usePoll` with the function that is its child: html`<${Loaded} poll=${poll}>${(data) => …}<//>`.
// If a later call is refused, the last answer stays, under the reason. The frame reports a placer that is away.
export function Loaded({ poll, children: show }) {
  if (!poll.data) return html`<${Pending} error=${poll.error} />`;
  const refused = poll.error && poll.error.code !== null;
  return html`
    ${refused && html`<p class="notice bad" role="alert">${poll.error.message} This is how it last stood.</p>`}
    ${show(poll.data)}`;
}
