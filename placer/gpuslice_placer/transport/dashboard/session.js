// The caller's token and identity. The token lasts as long as the browser's tab, and is never put in a cookie.
import { createContext, useContext, useEffect, useState } from "./ui.js";

// A header cannot carry other characters, and no token has them.
const TOKEN = /^[!-~]+$/;
const changes = new EventTarget();
let session = { token: sessionStorage.token ?? "", problem: "" };

function change(token, problem) {
  session = { token, problem };
  if (token) sessionStorage.token = token;
  else delete sessionStorage.token;
  changes.dispatchEvent(new Event("change"));
}

export const currentToken = () => session.token;

export function signIn(token) {
  if (TOKEN.test(token)) change(token, "");
  else signOut("That is no token.");
}

// Forgets the token. The form that then asks for one shows `problem`.
export function signOut(problem = "") {
  change("", problem);
}

// Returns `{token, problem}`, and renders the component again when they change.
export function useSession() {
  const [, setSeen] = useState(session);
  useEffect(() => {
    const update = () => setSeen(session);
    update();
    changes.addEventListener("change", update);
    return () => changes.removeEventListener("change", update);
  }, []);
  return session;
}

export const IdentityContext = createContext(null);

// Returns the placer's answer to WhoAmI, such as `{user, role, queues}`, or null until that has come.
export const useIdentity = () => useContext(IdentityContext);
