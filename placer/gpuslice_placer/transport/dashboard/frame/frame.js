// What surrounds every view: the navigation, the totals, the heading, and the warnings.
// One poll of GetOverview feeds the totals and the list views, and tells whether the placer answers.
import { Warnings } from "../components/freshness.js";
import { Empty, Pending } from "../components/states.js";
import { usePoll } from "../polling.js";
import { routeOf } from "../routes.js";
import { IdentityContext } from "../session.js";
import { classes, html, useLayoutEffect, useRef } from "../ui.js";
import { Filter, listRequest, Pager } from "./list_controls.js";
import { Navigation } from "./navigation.js";
import { useScrollPosition } from "./scrolling.js";
import { Totals } from "./totals.js";

// Every part of the overview comes with the totals, and this one costs the placer least.
const TOTALS_ONLY = { part: "services", limit: 1 };
const IDENTITY_REFRESH_MS = 60_000;

// Returns the page that a list may show. While the answer for another filter or offset is on its way, the last one of
// the same part stays, so that typing does not flicker. With the placer away, it would pass for the answer.
function useListPage(poll, part) {
  const partOfLatest = useRef();
  if (poll.data) partOfLatest.current = part;
  return poll.data ?? (partOfLatest.current === part && !poll.error ? poll.latest : null);
}

function Problem({ poll }) {
  const time = poll.latest && new Date(1000 * poll.receivedAt).toLocaleTimeString();
  const age = time ? ` The figures are from ${time}, and may be out of date.` : "";
  return html`<p id="problem" class="notice bad" role="alert">${poll.error.message}${age}</p>`;
}

function ListView({ route, address, page, error }) {
  if (!page) return html`<${Pending} error=${error} />`;
  if (!page.matching) {
    const usual = address.filter ? "Nothing matches the filter." : route.list.empty;
    return html`<${Empty}>${route.list.whyEmpty?.(address) ?? usual}<//>`;
  }
  return html`<${route.View} page=${page} address=${address} />`;
}

export function Frame({ address }) {
  const route = routeOf(address);
  const request = route.list ? listRequest(route.list, address) : TOTALS_ONLY;
  const overview = usePoll("GetOverview", request);
  const identity = usePoll("WhoAmI", {}, { everyMs: IDENTITY_REFRESH_MS });
  const page = useListPage(overview, request.part);
  const viewKey = `${route.name} ${address.id}`;

  useLayoutEffect(() => {
    document.title = [address.id, route.title, "gpuslice"].filter(Boolean).join(" · ");
  }, [viewKey]);
  useScrollPosition(`${viewKey} ${request.offset}`);

  return html`
    <${IdentityContext.Provider} value=${identity.data}>
      <div class=${classes("frame", overview.error && "stale")}>
        <${Navigation} current=${route} address=${address} />
        <div class="content">
          <section class="warnings" aria-label="Warnings">
            ${overview.error && html`<${Problem} poll=${overview} />`}
            ${overview.latest && html`<${Warnings} warnings=${overview.latest.warnings} />`}
          </section>
          <section aria-label="The fleet's totals">
            ${overview.latest && html`<${Totals} totals=${overview.latest.totals} />`}
          </section>
          <main>
            <div id="controls">
              <h1>${route.title}</h1>
              ${route.list && html`
                <${Filter} text=${address.filter} />
                <${Pager} page=${page} limit=${route.list.limit} />`}
              ${route.list?.Controls && html`<${route.list.Controls} address=${address} />`}
            </div>
            <div id="view" key=${viewKey} data-view=${route.name}>
              ${route.list
                ? html`<${ListView} route=${route} address=${address} page=${page} error=${overview.error} />`
                : html`<${route.View} page=${overview.latest} address=${address} />`}
            </div>
          </main>
        </div>
      </div>
    <//>`;
}
