const table = document.getElementById("rows"), rows = [...table?.tBodies[0].rows ?? []];
const filter = document.getElementById("filter"), everyRow = document.getElementById("every-row");
const headings = [...table?.tHead.rows[0].cells ?? []], folds = [...document.querySelectorAll("details")];
const keys = new Map(rows.map(row => [row, row.dataset.keys.toLowerCase().split(" ")]));
const names = new Set([...keys.values()].flat());
const inFrame = window.top !== window;
let sorted = null;

// A word that is a whole name matches only that name. Only a word that is in no name is looked for in the notes.
function matcher(word) {
  if (names.has(word) || /^(level|problem|sample)=\d+$/.test(word)) return row => keys.get(row).includes(word);
  if ([...names].some(name => name.includes(word))) return row => keys.get(row).some(key => key.includes(word));
  return row => row.textContent.toLowerCase().includes(word);
}

// Sizes around an x are one shape, and a number after "problem", "level" or "sample" is that one's.
function wordsOf(text) {
  const joined = text.toLowerCase().replace(/(\d)\s*[x×]\s*(?=\d)/g, "$1x").replace(/\b(level|problem|sample)\s+(?=\d)/g, "$1=");
  return joined.split(/\s+/).filter(Boolean);
}

function applyFilter() {
  const matchers = wordsOf(filter.value).map(matcher);
  for (const row of rows) row.hidden = !matchers.every(matches => matches(row));
  const count = rows.filter(row => !row.hidden).length;
  document.getElementById("count").textContent = `${count} row${count === 1 ? "" : "s"}`;
  table?.parentElement.scrollTo(0, 0);
}

function setFilter(text) {
  filter.value = text;
  if (text) everyRow.open = true;
  applyFilter();
}

function keyOf(cell) {
  const text = (cell.dataset.value ?? cell.textContent).trim();
  if (text === "") return null;
  const number = parseFloat(text.replace("inf", "Infinity").replaceAll(",", ""));
  return cell.classList.contains("n") && !Number.isNaN(number) ? number : text;
}

function sort(column, sign) {
  const natural = new Intl.Collator("en", { numeric: true });  // 16x256 comes before 128x256
  const compare = (a, b) => typeof a === "number" && typeof b === "number" ? (a > b) - (a < b) : natural.compare(a, b);
  for (const heading of headings) heading.removeAttribute("aria-sort");
  headings[column].setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const keyed = rows.map(row => [keyOf(row.cells[column]), row]);
  keyed.sort(([a], [b]) => (a === null) - (b === null) || sign * compare(a, b));  // blanks last, either way
  table.tBodies[0].append(...keyed.map(([, row]) => row));
  sorted = [column, sign];
}

// The history entry keeps the view, for Back and for a reload. The address has the filter too, for whoever is sent it.
function remember() {
  const address = new URL(location);
  address.search = filter.value ? new URLSearchParams({ filter: filter.value }) : "";
  const view = { filter: filter.value, sorted, open: folds.flatMap((fold, n) => fold.open ? [n] : []) };
  history.replaceState(view, "", inFrame ? undefined : address);
}

function restore(view) {
  for (const n of view.open) folds[n]?.toggleAttribute("open", true);
  if (headings[view.sorted?.[0]]) sort(...view.sorted);
  setFilter(view.filter);
}

function reveal(target) {
  if (target.hidden) setFilter("");
  for (let fold = target.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
  document.querySelector(".target")?.classList.remove("target");
  target.classList.add("target");
  target.tabIndex = -1;  // so that Tab goes on from here
  target.focus({ preventScroll: true });
  target.scrollIntoView({ block: target.matches("tr") ? "center" : "start" });
}

for (const heading of headings) {
  const button = Object.assign(document.createElement("button"), { textContent: heading.textContent });
  heading.replaceChildren(button);
  button.addEventListener("click", () => {
    sort(heading.cellIndex, heading.getAttribute("aria-sort") === "ascending" ? -1 : 1);
    remember();
  });
}

filter.addEventListener("input", () => {
  everyRow.open = true;
  applyFilter();
  remember();
});

document.addEventListener("click", event => {
  const link = event.target.closest("a[href^='#']");
  if (!link) return;
  event.preventDefault();  // MLflow shows the page from a blob in a sandbox, where a browser follows no such link
  remember();
  if (!inFrame) history.pushState(null, "", link.hash);
  if (link.dataset.filter) setFilter(link.dataset.filter);
  reveal(document.getElementById(link.hash.slice(1)));
  remember();
});

// MLflow's sandbox cannot open a run, and the copy of the page in it may have been logged from another store.
if (inFrame) for (const link of document.querySelectorAll("a[href^='http']")) link.replaceWith(link.textContent);

// A number stays on one line with its unit.
const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
for (let text; (text = texts.nextNode());) {
  if (!text.parentElement.closest("pre, code")) text.data = text.data.replace(/(\d) (?=(µs|ms|[kMG]B|[MG]iB|[GT]FLOP\/s)\b)/g, "$1\u00a0");
}

// A browser would also break a sentence's line at the minus sign of an exponent.
for (const sentence of document.querySelectorAll("p, dd, li, .cause, td.text")) {
  for (const text of [...sentence.childNodes].filter(node => node.nodeType === Node.TEXT_NODE)) {
    const parts = text.data.split(/([\d.]+e-\d+)/);
    const unbroken = number => Object.assign(document.createElement("span"), { className: "whole", textContent: number });
    if (parts.length > 1) text.replaceWith(...parts.map((part, place) => place % 2 ? unbroken(part) : part));
  }
}

const wanted = document.getElementById(location.hash.slice(1)), asked = new URLSearchParams(location.search).get("filter");
if (history.state) restore(history.state);
else {
  if (asked) setFilter(asked);
  if (wanted || asked) reveal(wanted ?? document.getElementById("all"));
}
window.addEventListener("popstate", event => event.state && restore(event.state));
document.addEventListener("toggle", remember, true);
