// The hook that keeps a call's answer up to date.
import { call, CallError } from "./placer.js";
import { useEffect, useState } from "./ui.js";

const REFRESH_MS = 2000;
// A call that takes longer is reported, but it stays open, so that a placer that is only slow is still heard.
const PATIENCE_MS = 3000;
const REFRESH_EVENT = "gpuslice-refresh";

// Has every poll on the page ask again now. Call it after a change.
export const refreshAll = () => document.dispatchEvent(new Event(REFRESH_EVENT));

// Repeats a call while the component is shown and the tab is visible. A null `request` makes no call. It returns:
// - `data`: the last answer to this very request, or null;
// - `latest`: the last answer to this request or an earlier one, or null;
// - `receivedAt`: when `latest` came, in seconds by the browser's clock;
// - `error`: a `CallError` if the last call failed or is overdue, or null.
export function usePoll(method, request = {}, { everyMs = REFRESH_MS, patienceMs = PATIENCE_MS } = {}) {
  const key = JSON.stringify([method, request]);
  const [answered, setAnswered] = useState({ key: null, answer: null, at: null });
  const [failed, setFailed] = useState(null);

  useEffect(() => {
    if (request === null) return undefined;
    let timer, asking;

    function stop() {
      clearTimeout(timer);
      asking?.abort();
    }

    async function ask() {
      stop();
      asking = new AbortController();
      const { signal } = asking;
      timer = setTimeout(() => setFailed({ key, error: new CallError("The placer is not answering.") }), patienceMs);
      let pauseMs = everyMs;
      try {
        const answer = await call(method, request, { signal });
        if (signal.aborted) return;
        setAnswered({ key, answer, at: Date.now() / 1000 });
        setFailed(null);
      } catch (error) {
        if (signal.aborted) return;
        setFailed({ key, error });
        pauseMs = Math.min(everyMs, REFRESH_MS);
      }
      clearTimeout(timer);
      timer = setTimeout(askIfVisible, pauseMs);
    }

    function askIfVisible() {
      if (!document.hidden) ask();
    }

    ask();
    document.addEventListener("visibilitychange", askIfVisible);
    document.addEventListener(REFRESH_EVENT, ask);
    return () => {
      stop();
      document.removeEventListener("visibilitychange", askIfVisible);
      document.removeEventListener(REFRESH_EVENT, ask);
    };
  }, [key, everyMs, patienceMs]);

  // A refusal is about one request, but a placer that is away stays away for the next one.
  const error = failed && (failed.key === key || failed.error.code === null) ? failed.error : null;
  const data = answered.key === key ? answered.answer : null;
  return { data, latest: answered.answer, receivedAt: answered.at, error };
}
