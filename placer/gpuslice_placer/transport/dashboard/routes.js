// The table of the dashboard's views. A route has:
// - `name`: the address's `view`;
// - `title`: the heading, and the link's text in the navigation;
// - `View`: the component. It is given `address`, and `page`, which is the last answer to GetOverview;
// - `group`: where the navigation lists it. A page of one thing has none, and takes the address's `id`;
// - `key`: the number key that chooses it, if any;
// - `list`, if it shows a part of the overview: that `part`, the page's `limit`, and the text for an `empty` list.
//   The frame then draws the filter and the pager, and renders the view only when `page` has items of that part.
//   A list with filters of its own has their `Controls`, `fields(address)` for the request, and `whyEmpty(address)`.
//   Without `list`, `page` may be null, and is good only for its `totals`, `at` and `month`.
import { Bookings } from "./views/bookings.js";
import { Cost } from "./views/cost.js";
import { gpuFilterFields, GpuFilters, whyNoGpus } from "./views/gpu_filters.js";
import { Gpus } from "./views/gpus.js";
import { GrantPage } from "./views/grant.js";
import { HostPage } from "./views/host.js";
import { History } from "./views/history.js";
import { Links } from "./views/links.js";
import { Mine } from "./views/mine.js";
import { Noisy } from "./views/noisy.js";
import { DayPlan } from "./views/plan.js";
import { Queues } from "./views/queues.js";
import { Services } from "./views/services.js";
import { SweepPage } from "./views/sweep.js";
import { Waiting } from "./views/waiting.js";
import { Waste } from "./views/waste.js";

const NO_HOSTS = "No host has joined yet.";

export const GROUPS = ["Fleet", "Work", "Schedule", "Reports"];

// The first route is the home page.
export const ROUTES = [
  {
    name: "hosts", title: "GPUs", View: Gpus, group: "Fleet", key: "1",
    list: {
      part: "hosts", limit: 24, empty: NO_HOSTS,
      Controls: GpuFilters, fields: gpuFilterFields, whyEmpty: whyNoGpus,
    },
  },
  {
    name: "links", title: "Links", View: Links, group: "Fleet", key: "2",
    list: { part: "hosts", limit: 24, empty: NO_HOSTS },
  },
  { name: "mine", title: "Mine", View: Mine, group: "Work", key: "0" },
  {
    name: "queues", title: "Queues", View: Queues, group: "Work", key: "3",
    list: { part: "queues", limit: 100, empty: "There are no queues." },
  },
  {
    name: "waiting", title: "Waiting", View: Waiting, group: "Work", key: "4",
    list: { part: "waiting", limit: 50, empty: "No request waits.", fields: () => ({ foldSweeps: true }) },
  },
  {
    name: "services", title: "Services", View: Services, group: "Work", key: "5",
    list: { part: "services", limit: 24, empty: "There are no services." },
  },
  {
    name: "plan", title: "Day plan", View: DayPlan, group: "Schedule", key: "6",
    list: { part: "plan", limit: 8, empty: NO_HOSTS },
  },
  { name: "history", title: "History", View: History, group: "Reports" },
  { name: "bookings", title: "Bookings", View: Bookings, group: "Schedule" },
  { name: "cost", title: "Cost", View: Cost, group: "Reports" },
  { name: "waste", title: "Waste", View: Waste, group: "Reports" },
  {
    name: "noisy", title: "Noisy neighbours", View: Noisy, group: "Reports", key: "7",
    list: { part: "noisy", limit: 100, empty: "Nobody takes more than their share of a GPU." },
  },
  { name: "grant", title: "Grant", View: GrantPage },
  { name: "sweep", title: "Sweep", View: SweepPage },
  { name: "host", title: "Host", View: HostPage },
];

export const routeOf = (address) => ROUTES.find((route) => route.name === address.view) ?? ROUTES[0];
