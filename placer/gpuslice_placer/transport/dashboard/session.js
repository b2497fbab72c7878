// The caller's bearer token and identity. Nothing is put in a cookie.
// A token that was typed or given in the address lasts as long as the browser's tab. A session from a sign-in link is
// shared by all tabs, since its link works only once. The placer ends it after some hours.
import { createContext, useContext, useEffect, useState } from "./ui.js";

// A header cannot carry other characters, and no token has them.
const TOKEN = /^[!-~]+$/;
// One proxy may serve the dashboards of several clusters, under different paths.
const SESSION_KEY = `gpuslice session ${new URL(".", location).pathname}`;
const changes = new EventTarget();

export const storedSession = () => localStorage.getItem(SESSION_KEY) ?? "";

let state = { token: sessionStorage.token ?? storedSession(), problem: "", waiting: false };

function change(fields) {
  state = { token: "", problem: "", waiting: false, ...fields };
  changes.dispatchEvent(new Event("change"));
}

// Another tab has signed in or out.
addEventListener("storage", ({ key }) => {
  if (key === SESSION_KEY && !sessionStorage.token && !state.waiting) change({ token: storedSession() });
});

export const currentToken = () => state.token;

export function keepToken(token) {
  if (!TOKEN.test(token)) return forget("That is no token.");
  sessionStorage.token = token;
  change({ token });
}

export const waitForSession = () => change({ waiting: true });

export function keepSession(session) {
  delete sessionStorage.token;
  localStorage.setItem(SESSION_KEY, session);
  change({ token: session });
}

// Forgets this tab's token, and the browser's session if that is `ended`. The sign-in form then shows `problem`.
export function forget(problem, ended) {
  delete sessionStorage.token;
  if (ended === storedSession()) localStorage.removeItem(SESSION_KEY);
  change({ problem });
}

// Returns `{token, problem, waiting}`, and renders the component again when they change.
export function useSession() {
  const [, setSeen] = useState(state);
  useEffect(() => {
    const update = () => setSeen(state);
    update();
    changes.addEventListener("change", update);
    return () => changes.removeEventListener("change", update);
  }, []);
  return state;
}

export const IdentityContext = createContext(null);

// Returns the placer's answer to WhoAmI, such as `{user, role, queues}`, or null until that has come.
export const useIdentity = () => useContext(IdentityContext);
