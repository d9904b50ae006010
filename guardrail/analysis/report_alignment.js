// The aligned runs of a task.
const LETTERS = { edit: "E", test: "T", run: "X", setup: "P", search: "S", read: "R", other: "O", reply: "A" };
const inColumn = (column) => `grid-column: ${column + 2}`;
const stepNumber = (run, index) => run.numbers?.[index] ?? index + 1;

// For each column and kind of step, the move that most runs made.
function usualMoves({ runs, moves }) {
  const counts = {}, usual = {};
  for (const run of runs) {
    run.columns.forEach((column, i) => {
      const move = run.moves[i], key = [column, moves[move][0]];
      counts[[column, move]] = (counts[[column, move]] ?? 0) + 1;
      if (counts[[column, move]] > (counts[[column, usual[key]]] ?? 0)) usual[key] = move;
    });
  }
  return usual;
}

// `sortBy` is the index of one of a run's values, or "". `choose(run, step, byKey)` is told of a step to show.
function drawAlignment(task, sortBy, choose) {
  const { runs, width } = task, pane = byId("alignment"), usual = usualMoves(task);
  const sorted = sortBy === "" ? runs : runs.toSorted((a, b) => (b.values[sortBy] ?? -Infinity) - (a.values[sortBy] ?? -Infinity));
  // Ids often differ only at their ends.
  let shared = runs.length > 1 ? runs[0].id.replace(/[^\W_]*$/, "") : "";
  while (!runs.every((run) => run.id.startsWith(shared))) shared = shared.replace(/[^\W_]*.$/s, "");
  if (runs.every((run) => run.id.length <= 20)) shared = "";
  const longest = Math.max(...runs.map((run) => run.id.length - shared.length));
  pane.style.setProperty("--columns", Math.max(width, 1));
  pane.style.setProperty("--label", `min(${Math.min(108 + 7.5 * longest, 230) + (sortBy === "" ? 0 : 56)}px, 40vw)`);
  for (const run of runs) {
    run.cells = cellsOf(task, run, usual, choose);
    const id = make("span", { class: "id", title: run.id }, shared ? "…" + run.id.slice(shared.length) : run.id);
    const value = sortBy !== "" && make("span", { class: "muted value" }, run.values[sortBy]?.toLocaleString("en") ?? "–");
    const thread = make("span", { class: "thread", style: `grid-column: 2 / ${(run.columns.at(-1) ?? 0) + 3}` });
    run.lane = make("div", { class: "lane" }, make("span", { class: "name" }, labelBadge(run.ok), id, value), thread, run.cells);
  }
  fill(pane, significanceStrip(task), make("div", { id: "ruler", class: "lane ruler", "aria-hidden": "true" }), sorted.map((run) => run.lane));
  pane.onkeydown = (event) => moveInAlignment(event, sorted, choose);
}

function significanceStrip({ tests, point }) {
  const tallest = Math.max(2, ...tests.map(([, p]) => -Math.log10(p || 1e-300)));
  const bars = tests.map(([column, p, corrected, what, passed, size, sure]) => {
    const title = `With ${visible(what)} here, ${passed} of ${size} passed. p = ${p}, corrected ${corrected}`;
    const height = 1 + (44 * -Math.log10(p || 1e-300)) / tallest;
    return make(
      "span", { class: `test-bar${sure ? " sure" : ""}`, style: inColumn(column), title, role: "img", "aria-label": title },
      sure ? "★" : column === point && "▼", make("i", { style: `height: ${height}px` }),
    );
  });
  return tests.length > 0 && make("div", { class: "lane strip" }, make("span", { class: "name" }, "significance"), bars);
}

function cellsOf(task, run, usual, choose) {
  if (!run.columns.length) {
    return [make("button", { class: "cell other", tabindex: -1, "aria-label": `${run.id}: no steps recorded`, onclick: () => choose(run, 1, false) }, "–")];
  }
  return run.columns.map((column, index) => {
    const [kind, target] = task.moves[run.moves[index]], number = stepNumber(run, index);
    const title = visible(`${run.id}, step ${number}: ${kind} ${target}`.trim());
    const style = `cell ${kind}${usual[[column, kind]] === run.moves[index] ? "" : " elsewhere"}`;
    return make(
      "button", { class: style, style: inColumn(column), tabindex: -1, title, "aria-label": title, onclick: () => choose(run, number, false) },
      LETTERS[kind], task.width <= 14 && make("span", {}, ` ${target || kind}`),
    );
  });
}

// The ruler counts the chosen run's steps, so that a step has the same number everywhere on the page.
function markInAlignment(run, number) {
  const cell = run.cells.find((_, index) => stepNumber(run, index) === number), pane = byId("alignment");
  markCurrent(pane, cell ?? run.cells[0]);
  if (!cell) run.cells[0].removeAttribute("aria-current");
  run.lane.setAttribute("aria-current", "true");
  const numbers = run.columns.map((column, index) => [column, stepNumber(run, index)]).filter(([, step]) => step < 100 || step % 5 === 0);
  fill(byId("ruler"), make("span", { class: "name" }, "step"), numbers.map(([column, step]) => make("span", { style: inColumn(column) }, step)));
  reveal(pane, cell, run.lane.firstChild.offsetWidth);
}

function moveInAlignment(event, runs, choose) {
  const row = runs.findIndex((run) => run.cells.includes(event.target)), from = runs[row];
  if (!from || event.altKey || event.metaKey) return;
  const at = from.cells.indexOf(event.target);
  const nearest = (run) => {
    const distances = run?.columns.map((column) => Math.abs(column - from.columns[at])) ?? [];
    return [run, Math.max(distances.indexOf(Math.min(...distances)), 0)];
  };
  const target = {
    ArrowLeft: [from, at - 1], ArrowRight: [from, at + 1], Home: [from, 0], End: [from, from.cells.length - 1],
    ArrowUp: nearest(runs[row - 1]), ArrowDown: nearest(runs[row + 1]),
  }[event.key];
  if (!target) return;
  event.preventDefault();
  const [run, index] = target;
  if (!run?.cells[index]) return;
  choose(run, stepNumber(run, index), true);
  run.cells[index].focus();
}
