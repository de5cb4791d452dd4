"use strict";
// Only one page of cases is in the document at a time, so thousands of them stay quick.
const PAGE = 50;
const PROBLEMS = -1; // Stands for the column of problems, whose order is that of `cases`.
const byId = (id) => document.getElementById(id);
const { columns, colours, kinds, cases } = JSON.parse(byId("data").textContent);
const firstClass = columns.length - colours.length; // The last columns are the classes' volumes.
const collator = new Intl.Collator(undefined, { numeric: true });
const view = { column: PROBLEMS, direction: 1, first: 0, cases: [] };
const headings = new Map();

function add(parent, tag, textContent = "", className = "") {
  const child = parent.appendChild(document.createElement(tag));
  return Object.assign(child, { textContent, className });
}

function addColour(label, column) {
  const colour = colours[column - firstClass];
  if (colour) label.insertBefore(add(label, "i"), label.firstChild).style.background = colour;
}

function compare(one, other) {
  if (view.column === PROBLEMS) return view.direction * (one.rank - other.rank);
  const [a, b] = [one.cells[view.column], other.cells[view.column]];
  if (a === null || b === null) return (a === null) - (b === null);
  const numbers = typeof a === "number" && typeof b === "number";
  return view.direction * (numbers ? a - b : collator.compare(a, b));
}

function choose() {
  const [words, kind] = [byId("search").value.toLowerCase(), byId("kind").value];
  const hasKind = (one) => !kind || one.problems.some(([found]) => found === kind);
  view.cases = cases.filter((one) => one.text.includes(words) && hasKind(one)).sort(compare);
  for (const [column, heading] of headings) {
    const order = view.direction > 0 ? "ascending" : "descending";
    heading.setAttribute("aria-sort", column === view.column ? order : "none");
  }
  show(0);
}

function show(first) {
  view.first = first;
  const [body, total] = [byId("cases").tBodies[0], view.cases.length];
  const last = Math.min(first + PAGE, total);
  body.replaceChildren();
  for (const one of view.cases.slice(first, last)) addCase(add(body, "tr"), one);
  byId("position").textContent = total ? `${first + 1} to ${last} of ${total}` : "No case matches.";
  byId("previous").disabled = first === 0;
  byId("next").disabled = last === total;
}

function addCase(row, one) {
  const place = add(row, "td", "", "picture");
  one.thumbnail.forEach((file, layer) => {
    const src = `data:image/${layer ? "png" : "jpeg"};base64,${file}`;
    Object.assign(add(place, "img"), { src, alt: layer ? "" : one.cells[0] });
  });
  place.onclick = () => place.classList.toggle("large");
  const about = add(row, "td", "", "about");
  add(about, "div", one.cells[0], "key");
  for (const [kind, detail] of one.problems) {
    const line = add(about, "div");
    add(line, "b", kind);
    line.append(": " + detail);
  }
  const values = add(row, "td", "", "values");
  for (let column = 1; column < columns.length; column++) {
    const [cell, isSorted] = [one.cells[column], column === view.column];
    if (column >= firstClass && !cell && !isSorted) continue;
    const value = add(values, "div", "", isSorted ? "sorted" : "");
    addColour(add(value, "small", columns[column]), column);
    value.append(cell ?? "");
  }
}

function addHeading(row, column, name) {
  headings.set(column, add(row, "th"));
  add(headings.get(column), "button", name).onclick = () => {
    view.direction = view.column === column ? -view.direction : 1;
    view.column = column;
    choose();
  };
}

cases.forEach((one, rank) => {
  one.rank = rank;
  one.text = [...one.cells.slice(0, firstClass), ...one.problems.flat()].join("\n").toLowerCase();
});
const head = add(byId("cases").tHead, "tr");
columns.slice(0, firstClass).forEach((name, column) => {
  addHeading(head, column, name);
  if (column === 0) addHeading(head, PROBLEMS, "problems");
});
document.querySelectorAll("#classes td:first-child").forEach((cell, number) => {
  const button = add(cell, "button");
  button.append(cell.firstChild);
  addColour(button, firstClass + number);
  button.onclick = () => {
    Object.assign(view, { column: firstClass + number, direction: 1 });
    choose();
    byId("search").scrollIntoView();
  };
});
byId("outlines").onchange = () => byId("cases").classList.toggle("bare");
for (const kind of kinds) add(byId("kind"), "option", kind);
byId("search").oninput = byId("kind").onchange = choose;
byId("previous").onclick = () => show(view.first - PAGE);
byId("next").onclick = () => show(view.first + PAGE);
choose();
