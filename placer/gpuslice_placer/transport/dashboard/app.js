// The dashboard's entry point. It shows the sign-in form, or else the frame with the view that the address names.
import { useAddress } from "./address.js";
import { keepFocusThroughRenders } from "./frame/focus.js";
import { Frame } from "./frame/frame.js";
import { SignIn } from "./frame/sign_in.js";
import { useSession } from "./session.js";
import { html, render } from "./ui.js";

function App() {
  const address = useAddress();
  const { token, problem, waiting } = useSession();
  if (waiting) return html`<main class="sign-in"><p class="empty" aria-busy="true">Signing in…</p></main>`;
  // The key drops all that was fetched with another token.
  return token ? html`<${Frame} key=${token} address=${address} />` : html`<${SignIn} problem=${problem} />`;
}

keepFocusThroughRenders();
render(html`<${App} />`, document.body.appendChild(document.createElement("div")));
