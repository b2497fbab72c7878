// Signing in with the code of a link that `gpuslice dashboard` has printed, and signing out.
import { post } from "./placer.js";
import { forget, keepSession, storedSession, waitForSession } from "./session.js";

// Trades the code for a session.
export async function signInWithCode(code) {
  waitForSession();
  try {
    keepSession((await post("sign-in", encodeURIComponent(code))).session);
  } catch (error) {
    // A link that is opened a second time must not cost the session that it gave.
    if (error.code === "UNAUTHENTICATED" && storedSession()) keepSession(storedSession());
    else forget(error.message);
  }
}

// Forgets this tab's token and the browser's session, and has the placer end that session.
export async function signOut() {
  const session = storedSession();
  forget("", session);
  if (!session) return;
  try {
    await post("sign-out", session, {}, { keepalive: true });
  } catch {
    forget("This browser is signed out, but the placer could not be told. There, the session runs out by itself.");
  }
}
