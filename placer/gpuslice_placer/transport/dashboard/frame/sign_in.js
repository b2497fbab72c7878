// The form that says how to get a sign-in link, and takes a token instead.
import { keepToken } from "../session.js";
import { html, useLayoutEffect, useRef } from "../ui.js";
import { Brand } from "./navigation.js";

export function SignIn({ problem }) {
  const field = useRef();
  useLayoutEffect(() => field.current.focus(), []);

  function submit(event) {
    event.preventDefault();
    const token = field.current.value.trim();
    field.current.value = "";
    keepToken(token);
  }

  return html`
    <main class="sign-in">
      <form id="login" class="panel" onSubmit=${submit}>
        <h1><${Brand} /></h1>
        ${problem && html`<p id="problem" class="notice bad" role="alert">${problem}</p>`}
        <p>Run <code>gpuslice dashboard</code> and open the link that it prints, or give a token.</p>
        <label>Token <input id="token" ref=${field} type="password" autocomplete="current-password" required /></label>
        <button class="primary">Show the fleet</button>
        <p class="faint">
          Any token will do. An admin makes one that can only look with${" "}
          <code>gpuslice token create NAME --role viewer</code>.
        </p>
      </form>
    </main>`;
}
