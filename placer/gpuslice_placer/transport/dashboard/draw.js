// The views. Users' text enters the page only through `el` and attributes, as text.

export function el(tag, classes, ...children) {
  const made = document.createElement(tag);
  if (classes) made.className = classes;
  made.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return made;
}

const figure = (value, digits = 2) => (value == null ? "–" : value.toLocaleString("en", { maximumFractionDigits: digits }));
const percent = (part, whole) => `${Math.round((100 * part) / (whole || 1))}%`;
const clock = (at) => new Date(1000 * at).toLocaleTimeString([], { hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
const hue = (name) => 60 + ([...name].reduce((sum, each) => (sum * 31 + each.codePointAt(0)) % 9973, 7) % 250); // red is for trouble
const note = (text) => el("p", "bad", text);

function size(mib) {
  if (mib == null) return "unknown";
  return mib >= 2 ** 20 ? `${figure(mib / 2 ** 20, 1)} TiB` : `${figure(mib / 1024, 1)} GiB`;
}

function duration(seconds) {
  const [per, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([each]) => seconds >= each) ?? [1, "s"];
  return `${figure(Math.max(0, seconds) / per, per > 60 ? 1 : 0)} ${unit}`;
}

function table(headers, rows) {
  const head = el("thead", "", el("tr", "", headers.map((text) => el("th", "", text))));
  return el("table", "", head, el("tbody", "", rows.map((cells) => el("tr", "", cells.map((cell) => el("td", "", cell))))));
}

// Start, length and filled are shares: of the bar, and of the slice.
function slice(classes, label, words, start, length, filled = 0) {
  const used = el("i"), made = el("div", `slice ${classes}`, used, el("bdi", "", label));
  Object.assign(made.style, { left: `${(100 * start).toFixed(2)}%`, width: `${(100 * length).toFixed(2)}%` });
  made.style.setProperty("--hue", hue(label));
  used.style.width = percent(Math.min(1, filled), 1);
  made.title = made.ariaLabel = words;
  made.role = "img";
  return made;
}

export function totals(all) {
  const gpus = Object.values(all.gpus).reduce((sum, count) => sum + count, 0);
  const entries = [
    [all.simulated ? "Hosts (simulated)" : "Hosts", figure(all.hosts)],
    all.hosts_down && ["Down", figure(all.hosts_down), "bad"],
    ["GPUs free", `${figure(all.gpus.free ?? 0)} of ${figure(gpus)}`],
    all.gpus.unhealthy && ["Unhealthy", figure(all.gpus.unhealthy), "bad"],
    ["Memory granted", `${percent(all.granted_mib, all.usable_mib)} of ${size(all.usable_mib)}`],
    ["Really used", percent(all.used_mib, all.usable_mib)],
    ["Grants", figure(all.grants)],
    ["Waiting", figure(all.waiting)],
  ];
  return entries.filter(Boolean).map(([name, value, classes]) => el("div", classes, el("dt", "", name), el("dd", "", value)));
}

function describe(held) {
  const busy = held.utilization == null ? "" : `, ${held.utilization}% of the SMs`;
  const kind = held.mig_profile ?? held.isolation;
  return `${held.name} of ${held.user}, ${kind}: uses ${size(held.used_mib)} of ${size(held.memory_mib)}${busy}. ${held.noisy ?? ""}`;
}

function gpuRow(host, gpu, holdings) {
  const slices = Math.max(0, ...gpu.mig_profiles.map((each) => each.slices));
  const instances = gpu.mig_instances ?? [];
  const usable = gpu.usable_mib || instances.reduce((sum, each) => sum + each.memory_mib, 0) || 1;
  const parts = instances
    .filter((each) => slices && each.slices && !holdings.some((held) => held.mig_start === each.start))
    .map((each) => slice("standing", each.profile, `An idle ${each.profile}`, each.start / slices, each.slices / slices));
  let end = 0;
  for (const [at, held] of holdings.entries()) {
    const placed = slices && held.mig_slices;
    const [start, length] = placed ? [held.mig_start / slices, held.mig_slices / slices] : [end, held.memory_mib / usable];
    const part = slice(held.noisy ? "noisy" : "", held.name, describe(held), start, length, held.used_mib / (held.memory_mib || 1));
    part.lastChild.append(el("small", "", ` ${held.user}`));
    Object.assign(part, { tabIndex: 0 }).dataset.key = `${host.name} ${gpu.index} ${at}`;
    parts.push(part);
    end += length;
  }
  if (gpu.outside_mib && !gpu.mig_enabled) {
    parts.push(slice("outside", "", `${size(gpu.outside_mib)} outside any slot`, end, gpu.outside_mib / usable));
  }
  const mode = gpu.loan ? "lent" : gpu.allocator === "slurm" ? "Slurm" : (gpu.mode ?? "idle");
  const granted = holdings.reduce((sum, held) => sum + held.memory_mib, 0);
  const use = granted || gpu.used_mib ? ` · ${figure((gpu.used_mib ?? 0) / 1024, 0)}/${figure(granted / 1024, 0)} GiB` : "";
  const busy = use && gpu.utilization != null ? ` · ${gpu.utilization}%` : "";
  return el("div", "row", el("span", "faint", gpu.index), el("div", "bar", parts), el("span", "faint", mode + use + busy));
}

function heading(host) {
  const facts = [...new Set(host.gpus.map((gpu) => gpu.model)), ...Object.entries(host.labels).map((pair) => pair.join("="))];
  const state = [host.state === "down" && "down", host.cordoned && "cordoned", host.note].filter(Boolean).join(", ");
  if (host.simulated) facts.push("simulated");
  return el("h2", "", host.name, " ", state && el("span", "bad", state, " "), el("small", "", facts.join(" · ")));
}

function hostPanel(host, holdings) {
  const rows = host.gpus.map((gpu) => gpuRow(host, gpu, holdings.filter((held) => held.gpu === gpu.index)));
  const problems = host.gpus.flatMap((gpu) =>
    [gpu.cordoned && (gpu.note ? `cordoned (${gpu.note})` : "cordoned"), gpu.problem, ...(gpu.mig_instances ?? []).map((each) => each.problem)].filter(Boolean).map((text) => `GPU ${gpu.index}: ${text}`));
  const noisy = holdings.filter((held) => held.noisy).map((held) => `GPU ${held.gpu}, ${held.name}: ${held.noisy}`);
  const detail = el("p", "faint detail");
  const panel = el("section", "", heading(host), rows, [...host.problems, ...problems, ...noisy].map(note), detail);
  panel.addEventListener("focusin", (event) => (detail.textContent = event.target.title));
  panel.addEventListener("focusout", () => (detail.textContent = ""));
  return panel;
}

function hosts(page) {
  const key = "A pale slice is granted, and its dark part is really used; red stripes are outside any slot. At the right: used/granted, and SMs.";
  const panels = page.hosts.map((host) => hostPanel(host, page.holdings.filter((held) => held.host === host.name)));
  return [el("div", "hosts", panels), el("p", "faint", key)];
}

function links(page) {
  const kind = (link) => (link.startsWith("NV") ? "nvlink" : ["PIX", "PXB"].includes(link) ? "near" : "");
  const matrix = (host) => el("table", "matrix",
    el("thead", "", el("tr", "", ["GPU", ...host.gpus.map((gpu) => gpu.index), "NUMA"].map((text) => el("th", "", text)))),
    el("tbody", "", host.gpus.map((gpu) =>
      el("tr", "", el("th", "", gpu.index), gpu.links.map((link) => el("td", kind(link), link)), el("td", "", figure(gpu.numa))))));
  return el("div", "hosts", page.hosts.map((host) => el("section", "", heading(host), matrix(host))));
}

function queues(page) {
  const depths = new Map(), most = Math.max(1, ...page.queues.map((queue) => Math.max(queue.used, queue.quota ?? 0)));
  const rows = page.queues.map((queue) => {
    depths.set(queue.name, (depths.get(queue.parent) ?? -1) + 1);
    const quota = queue.quota ?? queue.used, bar = el("div", "bar");
    if (quota) bar.append(slice("", "", `${figure(queue.used - queue.borrowed)} of its quota`, 0, quota / most, queue.used / quota));
    if (queue.borrowed) bar.append(slice("", "borrowed", `${figure(queue.borrowed)} borrowed`, quota / most, queue.borrowed / most, 1));
    bar.style.minWidth = "220px";
    const users = queue.users.filter((user) => user.used).map((user) => `${user.name} ${figure(user.used)}`).join(", ");
    const figures = [queue.quota, queue.limit, queue.fair_share, queue.used, queue.borrowed, queue.waiting].map((each) => figure(each));
    return ["\u2003".repeat(depths.get(queue.name)) + queue.name, bar, ...figures, users];
  });
  return el("section", "", table(["Queue", "GPUs", "Quota", "Limit", "Fair share", "Used", "Borrowed", "Waiting", "Who"], rows));
}

function waiting(page) {
  const rows = page.waiting.map((grant) => [
    grant.name, grant.user, grant.queue, grant.priority, duration(page.at - grant.created_at),
    grant.expected_start && `in ${duration(grant.expected_start - page.at)}`, grant.reason?.code, grant.reason?.message,
  ]);
  return el("section", "", table(["Request", "User", "Queue", "Priority", "Waited", "Starts", "Reason", "Why"], rows));
}

function services(page) {
  return el("div", "hosts", page.services.map((service) => {
    const state = `${service.state} · ${service.ready} of ${service.wanted} ready · revision ${service.revision} · ${service.user}`;
    const rows = service.replicas.map((replica) =>
      [replica.name, replica.state, replica.gpus.map((each) => `${each.host}:${each.gpu}`).join(" "), replica.endpoint, replica.message]);
    return el("section", "", el("h2", "", service.name, " ", el("small", "", state)), el("p", "", service.scaling_reason),
      service.problem && note(service.problem), rows.length > 0 && table(["Replica", "State", "GPUs", "Endpoint", "Note"], rows));
  }));
}

function plan({ plan: day }) {
  const now = day.at - (day.at % 60), share = (at) => (at - now) / 86400, lanes = new Map();
  for (const block of day.blocks) {
    for (const key of block.gpus.map((gpu) => `${block.host} ${gpu}`)) lanes.set(key, [...(lanes.get(key) ?? []), block]);
  }
  const row = (label, classes, parts) => el("div", "row", el("span", "faint", label), el("div", `bar ${classes}`, parts));
  const hours = [1, 4, 7, 10, 13, 16, 19, 22].map((hour) => now - (now % 3600) + 3600 * hour);
  const rows = day.hosts.flatMap((host) => host.gpus.map((gpu) => `${host.name} ${gpu}`)).map((key) =>
    row(key, "", (lanes.get(key) ?? []).map((block) => {
      const start = Math.max(now, block.start - (block.start % 60)), end = block.end - (block.end % 60);
      const words = `${block.name}, ${block.kind}, from ${clock(start)} to ${clock(end)}`;
      return slice(block.kind, block.name, words, share(start), share(end) - share(start), block.kind === "service" ? 1 : 0);
    })));
  const notes = [
    ...day.left_out.slice(0, 50).map((each) => `${each.name} is left out: ${each.reason.message}`),
    ...day.shortfall.map((each) => `${each.service} has no room for ${each.replicas} replicas due at ${clock(each.at)}.`),
  ];
  const key = "Services are dark, running work is pale, and planned jobs are dashed." + (day.planning ? "" : " Planning is off, so jobs go by fair order.");
  const axis = row("", "axis", hours.map((at) => slice("", `| ${clock(at)}`, clock(at), share(at), 0.08)));
  return el("section", "day", axis, rows, notes.map(note), el("p", "faint", key));
}

function noisy(page) {
  const rows = page.holdings.map((held) => [held.name, held.user, `${held.host} GPU ${held.gpu}`, held.noisy]);
  return el("section", "", table(["Grant", "User", "Where", "What it takes"], rows));
}

const NO_HOSTS = "No host has joined yet.";
export const VIEWS = {
  hosts: { title: "GPUs", part: "hosts", limit: 24, draw: hosts, empty: NO_HOSTS },
  links: { title: "Links", part: "hosts", limit: 24, draw: links, empty: NO_HOSTS },
  queues: { title: "Queues", part: "queues", limit: 100, draw: queues, empty: "There are no queues." },
  waiting: { title: "Waiting", part: "waiting", limit: 50, draw: waiting, empty: "No request waits." },
  services: { title: "Services", part: "services", limit: 24, draw: services, empty: "There are no services." },
  plan: { title: "Day plan", part: "plan", limit: 8, draw: plan, empty: NO_HOSTS },
  noisy: { title: "Noisy neighbours", part: "noisy", limit: 100, draw: noisy, empty: "Nobody takes more than their share of a GPU." },
};
