// The page's only script. Every few seconds it fetches the page again and applies the differences. It also shows
// times in the reader's time zone, and handles menus, ticks, tooltips and the theme. Links and forms work without it.

// How long an update may take before the page says that dlqd cannot be reached.
const UPDATE_TIMEOUT_MS = 10_000;
const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const DAY = { month: "short", day: "numeric" };
const FORMATS = {
  clock: new Intl.DateTimeFormat("en-US", CLOCK),
  day: new Intl.DateTimeFormat("en-US", { ...DAY, ...CLOCK }),
  full: new Intl.DateTimeFormat("en-US", { ...DAY, ...CLOCK, second: "2-digit" }),
};
const root = document.documentElement;
let updatedAt = Date.now();
let timer;

// Rewrites each time in the reader's zone. `data-at` holds the time, and `data-as` says how to show it.
function showLocalTimes(page) {
  for (const element of page.querySelectorAll("[data-at]")) {
    const { at, as } = element.dataset;
    if (as === "title") element.title = FORMATS.full.format(at);
    else element.textContent = FORMATS[as].format(at).replace(/, 00:00$/, "");
  }
}

// The key by which a node is matched with its counterpart in the fresh page.
function keyOf(node) {
  return node.id || node.dataset?.key || `${node.nodeName}.${node.classList?.[0] ?? ""}`;
}

// Makes `old` look like `fresh` by changing only what differs. Nodes that stay keep their focus, text and scroll.
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  // A form keeps its id, or an update between the two clicks of a double click would make them two submissions.
  if (old.name === "submission") return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  morphAttributes(old, fresh);
  morphChildren(old, fresh);
}

// Leaves `open` alone, since the reader decides which menus and samples are open.
function morphAttributes(old, fresh) {
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
}

function morphChildren(old, fresh) {
  const unmatched = Map.groupBy(old.childNodes, keyOf);
  const wanted = [...fresh.childNodes].map((child) => {
    const match = unmatched.get(keyOf(child))?.shift();
    if (match?.nodeName !== child.nodeName) {
      match?.remove();
      return child;
    }
    morph(match, child);
    return match;
  });
  for (const child of [...unmatched.values()].flat()) child.remove();
  wanted.forEach((child, index) => {
    if (old.childNodes[index] !== child) old.insertBefore(child, old.childNodes[index] ?? null);
  });
}

// Fetches the page and applies it. Returns a message if that fails.
async function update() {
  const reply = await fetch(location.href, { signal: AbortSignal.timeout(UPDATE_TIMEOUT_MS) });
  if (reply.status === 401 || reply.status === 403) return "You are signed out: reload to sign in again.";
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  const content = page.querySelector("[data-refresh]");
  if (!content) return page.querySelector(".notice p")?.textContent ?? `dlqd cannot be reached (${reply.status}).`;
  const focused = document.activeElement;
  showLocalTimes(content);
  morph(document.querySelector("main"), content);
  // A row loses the focus when it moves to another place in its table.
  if (document.activeElement !== focused) focused.focus({ preventScroll: true });
  document.title = page.title;
  updatedAt = Date.now();
}

// Updates the page, shows or hides the warning that it is out of date, and schedules the next update.
async function refresh() {
  // New rows would push the ticked ones down the list, and then out of the form.
  if (document.querySelector("#ticked td :checked")) {
    document.querySelector(".live").textContent = "Paused";
    return schedule();
  }
  const problem = await update().catch(() => "dlqd cannot be reached.");
  const banner = document.getElementById("stale");
  const text = problem ? `${problem} The figures below are from ${FORMATS.full.format(updatedAt)}. Still trying.` : "";
  if (banner.textContent !== text) banner.textContent = text;
  banner.hidden = !problem;
  root.classList.toggle("stale", Boolean(problem));
  document.querySelector(".live").textContent = problem ? "Offline" : "Live";
  schedule();
}

function schedule() {
  clearTimeout(timer);
  const seconds = document.querySelector("[data-refresh]")?.dataset.refresh;
  if (seconds && !document.hidden) timer = setTimeout(refresh, seconds * 1000);
}

function closeMenus(except) {
  for (const menu of document.querySelectorAll(".menu[open]")) {
    if (menu.contains(except)) continue;
    if (menu.contains(document.activeElement)) menu.querySelector("summary").focus();
    menu.open = false;
  }
}

// Shows the tooltip of the chart's bar under the pointer.
function showTip(event) {
  const tip = document.getElementById("tip");
  if (!tip) return;
  const { from, tip: text } = event.target.dataset ?? {};
  tip.hidden = !text;
  if (!text) return;
  tip.textContent = `${FORMATS.full.format(from)}\n${text}`;
  const bar = event.target.getBoundingClientRect();
  const left = bar.left > root.clientWidth / 2 ? bar.left - tip.offsetWidth - 8 : bar.right + 8;
  tip.style.left = `${Math.max(4, Math.min(left, root.clientWidth - tip.offsetWidth - 4))}px`;
  tip.style.top = `${bar.top + scrollY + 8}px`;
}

function switchTheme() {
  const isDark = root.dataset.theme
    ? root.dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = isDark ? "light" : "dark";
  localStorage.setItem("dlqd-theme", root.dataset.theme);
}

document.addEventListener("DOMContentLoaded", () => {
  showLocalTimes(document);
  document.getElementById("zone")?.replaceChildren(FORMATS.full.resolvedOptions().timeZone);
  document.getElementById("theme")?.addEventListener("click", switchTheme);
  schedule();
});
document.addEventListener("visibilitychange", () => {
  clearTimeout(timer);
  if (!document.hidden && document.querySelector("[data-refresh]")) refresh();
});
document.addEventListener("click", (event) => closeMenus(event.target));
document.addEventListener("change", ({ target }) => {
  if (target.id !== "tick-all") return;
  for (const box of target.form.querySelectorAll("td [type=checkbox]")) box.checked = target.checked;
});
document.addEventListener("pointerover", showTip);
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") closeMenus(null);
  const search = document.getElementById("find") ?? document.getElementById("search");
  if (event.key === "/" && search && !event.target.closest("input, select")) {
    event.preventDefault();
    search.select();
  }
});

root.classList.add("scripted");
// This comes last, because it throws in a browser that blocks storage.
root.dataset.theme = localStorage.getItem("dlqd-theme") ?? "";
