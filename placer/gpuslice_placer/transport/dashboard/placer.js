// Calls to the placer. Requests and answers are the messages of placer.proto as protobuf's JSON, so fields are named
// in camelCase, an `optional` field may be absent, and a 64-bit integer is a string.
import { currentToken, forget, storedSession } from "./session.js";

const TIMEOUT_S = 30;

// A call that failed. Its message is a sentence for the user. `code` is the placer's, and null if it did not answer.
export class CallError extends Error {
  constructor(message, code = null) {
    super(message);
    this.code = code;
  }
}

// Makes a call, such as `call("Get", { name })`, and returns its answer or throws a `CallError`.
export async function call(method, request = {}, { signal } = {}) {
  const token = currentToken();
  try {
    return await post(method, token, request, { signal });
  } catch (error) {
    if (error.code === "UNAUTHENTICATED" && token === currentToken()) {
      forget(token === storedSession() ? error.message : "That token is unknown, revoked or expired.", token);
    }
    throw error;
  }
}

// Posts to one of the page's routes with this bearer token, and returns the answer or throws a `CallError`.
export async function post(route, token, request = {}, { signal, keepalive = false } = {}) {
  const timeout = AbortSignal.timeout(1000 * TIMEOUT_S);
  let response, answer;
  try {
    response = await fetch(`ui/${route}`, {
      method: "POST",
      keepalive,
      headers: { Authorization: `Bearer ${token}`, "Content-Type": "application/json" },
      body: JSON.stringify(request),
      signal: signal ? AbortSignal.any([signal, timeout]) : timeout,
    });
    answer = await response.json();
  } catch {
    // A proxy in front of a placer that is away answers with a page of its own, which is not JSON.
    throw new CallError(timeout.aborted ? "The placer is not answering." : "The placer cannot be reached.");
  }
  if (response.ok) return answer;
  if (!answer?.message) throw new CallError("The placer cannot be reached.");
  throw new CallError(`The placer says: ${answer.message.replace(/\.?$/, ".")}`, answer.code);
}
