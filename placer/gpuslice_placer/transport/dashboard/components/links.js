// Links to the pages of a grant, a sweep and a host. A name may be used again, so pass the `id` where it is known.
import { href } from "../address.js";
import { html } from "../ui.js";

// The <bdi> keeps a name in a right-to-left script from reordering the text around it.
const link = (view, id, name) => html`<a href=${href({ view, id: id || name })}><bdi>${name || id}</bdi></a>`;

export const GrantLink = ({ id, name }) => link("grant", id, name);
export const SweepLink = ({ id, name }) => link("sweep", id, name);
export const HostLink = ({ name }) => link("host", name, name);
