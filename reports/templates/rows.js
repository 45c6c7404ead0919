const table = document.getElementById("rows"), body = table.tBodies[0], rows = [...body.rows];
const texts = new Map(rows.map(row => [row, [...row.cells].map(cell => cell.textContent).join(" ").toLowerCase()]));

document.getElementById("filter").addEventListener("input", event => {
  const words = event.target.value.toLowerCase().split(/\s+/);
  for (const row of rows) row.hidden = !words.every(word => texts.get(row).includes(word));
  document.getElementById("count").textContent = `${rows.filter(row => !row.hidden).length} rows`;
});

function keyOf(cell) {
  const text = (cell.dataset.value ?? cell.textContent).trim();
  const numeric = "value" in cell.dataset || cell.classList.contains("n");
  return text === "" ? null : numeric ? parseFloat(text.replace("inf", "Infinity").replaceAll(",", "")) : text;
}

for (const heading of table.tHead.rows[0].cells) {
  const button = Object.assign(document.createElement("button"), { textContent: heading.textContent });
  heading.replaceChildren(button);
  button.addEventListener("click", () => {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const keyed = rows.map(row => [keyOf(row.cells[heading.cellIndex]), row]);
    keyed.sort(([a], [b]) => (a === null) - (b === null) || sign * ((a > b) - (a < b)));  // blanks last, either way
    for (const [, row] of keyed) body.append(row);
  });
}
