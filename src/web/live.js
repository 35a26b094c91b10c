// Keeps the page up to date, and shows times in the reader's zone. Every link and form works without it.

const PATIENCE_MS = 10_000;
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

function localise(page) {
  for (const element of page.querySelectorAll("[data-at]")) {
    const { at, as } = element.dataset;
    if (as === "title") element.title = FORMATS.full.format(at);
    else element.textContent = FORMATS[as].format(at).replace(/, 00:00$/, "");
  }
}

function keyOf(node) {
  return node.id || node.dataset?.key || `${node.nodeName}.${node.classList?.[0] ?? ""}`;
}

// Makes `old` look like `fresh` by changing only what differs. Nodes that stay keep their focus, text and scroll.
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const unclaimed = Map.groupBy(old.childNodes, keyOf);
  const wanted = [...fresh.childNodes].map((child) => {
    const match = unclaimed.get(keyOf(child))?.shift();
    if (match?.nodeName !== child.nodeName) {
      match?.remove();
      return child;
    }
    morph(match, child);
    return match;
  });
  for (const child of [...unclaimed.values()].flat()) child.remove();
  wanted.forEach((child, index) => {
    if (old.childNodes[index] !== child) old.insertBefore(child, old.childNodes[index] ?? null);
  });
}

// Returns what went wrong, if anything.
async function update() {
  const reply = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (reply.status === 401 || reply.status === 403) return "You are signed out: reload to sign in again.";
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  const content = page.querySelector("[data-refresh]");
  if (!content) return page.querySelector(".notice p")?.textContent ?? `dlqd cannot be reached (${reply.status}).`;
  const focused = document.activeElement;
  localise(content);
  morph(document.querySelector("main"), content);
  // A row that moves up the ranking loses the focus on its way.
  if (document.activeElement !== focused) focused.focus({ preventScroll: true });
  document.title = page.title;
  updatedAt = Date.now();
}

async function refresh() {
  const problem = await update().catch(() => "dlqd cannot be reached.");
  const banner = document.getElementById("stale");
  const text = problem ? `${problem} This is how things stood at ${FORMATS.full.format(updatedAt)}. Still trying.` : "";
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
  localise(document);
  document.getElementById("zone")?.replaceChildren(FORMATS.full.resolvedOptions().timeZone);
  document.getElementById("theme")?.addEventListener("click", switchTheme);
  schedule();
});
document.addEventListener("visibilitychange", () => {
  clearTimeout(timer);
  if (!document.hidden && document.querySelector("[data-refresh]")) refresh();
});
document.addEventListener("click", (event) => closeMenus(event.target));
document.addEventListener("pointerover", showTip);
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") closeMenus(null);
  const search = document.getElementById("find");
  if (event.key === "/" && search && !event.target.closest("input, select")) {
    event.preventDefault();
    search.select();
  }
});

root.classList.add("scripted");
// Last, because a browser that blocks storage throws here.
root.dataset.theme = localStorage.getItem("dlqd-theme") ?? "";
