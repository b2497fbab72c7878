// The list of views, and who is signed in. It is a side bar on a wide screen, and a menu on a narrow one.
import { go, href } from "../address.js";
import { GROUPS, ROUTES } from "../routes.js";
import { useIdentity } from "../session.js";
import { signOut } from "../signing.js";
import { classes, html, useState } from "../ui.js";
import { useKeys } from "./keys.js";

export function Brand() {
  return html`<span class="brand"><span class="mark" aria-hidden="true"><i /><i /><i /></span>gpuslice</span>`;
}

function Caller() {
  const identity = useIdentity();
  return html`
    <div class="caller">
      ${identity && html`<p><bdi>${identity.user}</bdi> <span class="badge">${identity.role}</span></p>`}
      <button onClick=${signOut}>Sign out</button>
    </div>`;
}

export function Navigation({ current, address }) {
  const [menuOpen, setMenuOpen] = useState(false);
  // The filter stays from one list to the next, so that one can follow a user or a host through them.
  const addressOf = (route) => ({ view: route.name, filter: route.list && current.list && address.filter });
  const keyed = ROUTES.filter((route) => route.key);
  useKeys(Object.fromEntries(keyed.map((route) => [route.key, () => go(addressOf(route))])));

  const link = (route) => html`
    <a key=${route.name} href=${href(addressOf(route))} aria-current=${route === current ? "page" : null}
      aria-keyshortcuts=${route.key} onClick=${() => setMenuOpen(false)}>
      ${route.title}${route.key && html`<kbd aria-hidden="true">${route.key}</kbd>`}
    </a>`;
  const group = (name) => {
    const routes = ROUTES.filter((route) => route.group === name);
    return routes.length > 0 && html`
      <div key=${name} role="group" aria-label=${name}><p aria-hidden="true">${name}</p>${routes.map(link)}</div>`;
  };

  return html`
    <header class=${classes("side-bar", menuOpen && "open")}>
      <a class="home" href=${href({ view: ROUTES[0].name })}><${Brand} /></a>
      <button id="menu" aria-expanded=${menuOpen} aria-controls="tabs" onClick=${() => setMenuOpen(!menuOpen)}>
        Menu
      </button>
      <nav id="tabs" aria-label="Views">${GROUPS.map(group)}</nav>
      <${Caller} />
    </header>`;
}
