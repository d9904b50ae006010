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
  const bars = tests.map(([column, p, what, passed, size, sure]) => {
    const title = `Of the runs that ${visible(what)}, ${passed} of ${size} passed (p = ${p}, not corrected).`;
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

// The graph of the states of a task's files, splitting and merging from left to right.
function stateGraph(runs, start) {
  const states = new Map(), flows = new Map();
  for (const run of runs) {
    run.states.forEach((id, i) => {
      if (!states.has(id)) states.set(id, { id, runs: new Set(), ends: [], next: new Set(), layer: 0 });
      states.get(id).runs.add(run);
      if (!i) return;
      const from = states.get(run.states[i - 1]), to = states.get(id), key = [from.id, id, run.ok].join();
      from.next.add(to);
      flows.set(key, { from, to, ok: run.ok, runs: (flows.get(key)?.runs ?? new Set()).add(run) });
    });
    states.get(run.states.at(-1)).ends.push(run.ok);
  }
  // A state lies right of all that lead to it, but for a run that returns to an earlier one.
  const order = [], seen = new Set();
  (function visit(state) {
    seen.add(state);
    for (const next of [...state.next].reverse()) if (!seen.has(next)) visit(next);
    state.rank = order.push(state);
  })(states.get(start));
  const layers = [];
  for (const state of order.reverse()) {
    (layers[state.layer] ??= []).push(state);
    for (const next of state.next) if (next.rank < state.rank) next.layer = Math.max(next.layer, state.layer + 1);
  }
  return { layers, flows: [...flows.values()] };
}

function drawStates(task) {
  const { traced, attractors, start } = task;
  const runs = task.runs.filter((run) => run.states).map((run) => ({ ...run, states: run.states.length > 60 ? [...run.states.slice(0, 59), run.states.at(-1)] : run.states }));
  byId("states").replaceChildren();
  byId("states").hidden = !runs.length;
  byId("states-note").textContent = !runs.length
    ? "These runs record neither their files nor a final patch."
    : (traced ? "Each box is one state of the files, up to 60 a run." : "These logs hold only a final patch, so only final states are known.") +
      " Solid lines are passing runs and dashed ones failing; ✓ and ✗ count the runs that end in a state. A heavy border marks an attractor, which most runs reach.";
  if (!runs.length) return;
  const { layers, flows } = stateGraph(runs, start);
  const [wide, high, row] = [128, 38, 50];
  const pitch = Math.max(wide + 56, Math.min(340, (byId("states").clientWidth - wide - 42) / Math.max(layers.length - 1, 1)));
  const top = flows.some(({ from, to }) => to.layer !== from.layer + 1) ? 30 : 2;
  const height = row * Math.max(...layers.map((layer) => layer.length));
  for (const layer of layers) {
    layer.forEach((state, i) => Object.assign(state, { x: 2 + state.layer * pitch, y: top + (height * (i + 0.5)) / layer.length }));
  }
  const lines = flows.map(({ from, to, ok, runs }) => {
    const shift = ok === null ? 0 : ok ? -6 : 6, [y1, y2] = [from.y + shift, to.y + shift];
    const [x1, x2] = [from.x + wide, to.x], middle = (x1 + x2) / 2;
    // A line that skips or goes back arches over the boxes in its way.
    const blocked = layers.slice(from.layer + 1, to.layer).flat().some((s) => Math.abs(s.y - (y1 + y2) / 2) < high);
    const lift = Math.min(y1, y2) - 62;
    const d = to.layer > from.layer && !blocked
      ? `M${x1} ${y1}C${middle} ${y1} ${middle} ${y2} ${x2} ${y2}`
      : `M${x1} ${y1}C${x1 + 70} ${lift} ${x2 - 70} ${lift} ${x2} ${y2}`;
    const title = make("title", {}, [...runs].map((run) => visible(run.id)).join("\n"));
    return make("path", { d, class: `flow ${tone(ok)}`, "stroke-width": Math.min(1 + runs.size, 9) }, title);
  });
  const boxes = layers.flat().map((state) => {
    const ended = [[true, "✓"], [false, "✗"], [null, "?"]].map(([ok, sign]) => [sign, state.ends.filter((end) => end === ok).length]);
    const words = [`${state.runs.size} run${state.runs.size > 1 ? "s" : ""}`, ...ended.filter(([, n]) => n).map((end) => end.join(""))];
    const [x, y] = [state.x + wide / 2, state.y];
    return make(
      "g", {},
      make("title", {}, [...state.runs].map((run) => visible(run.id)).join("\n")),
      make("rect", { x: state.x, y: y - high / 2, width: wide, height: high, rx: 7, class: `state${attractors.includes(state.id) ? " attractor" : ""}` }),
      make("text", { x, y: y - 8, class: "middle muted" }, state.id === start ? "no change" : visible(state.id.slice(0, 7))),
      make("text", { x, y: y + 8, class: "middle" }, words.join("\u2002")),
    );
  });
  const size = { width: (layers.length - 1) * pitch + wide + 40, height: top + height + 2 };
  byId("states").append(make("svg", { ...size, role: "group", "aria-label": "States of the files" }, ...lines, ...boxes));
}

// The report shows the task, the run and the step that its address names.
const lines = { drawings: byId("drawings").textContent.split("\n"), texts: byId("texts").textContent.split("\n") };
const LEFT_OUT = "This run's text is left out, to keep the page small. Run guardrail analyze with --task, or guardrail view, to see it.";
const taskNames = [...byId("task-choice").options].map((option) => decodeURIComponent(option.dataset.name));
const shown = { turn: 0, index: null, task: null, sortBy: null, run: null };
const viewer = new RunViewer((step, byKey) => choose(shown.run, step, byKey));

// Steps that the keyboard passes through leave one entry in the history.
function choose(run, step, byKey) {
  go({ task: taskNames[shown.index], sort: address.read().sort, run: run.id, step }, byKey);
}

// The entry that is left remembers where the page was, so that Back returns there.
function go(parts, replace = false) {
  if (address.link(parts) === location.hash) return moveTo(parts.at);
  history.replaceState({ scrollY, link: [...document.links].indexOf(document.activeElement) }, "");
  address.go(parts, replace);
}

function moveTo(id) {
  const target = id && byId(id);
  if (!target) return;
  target.tabIndex = -1;
  target.focus({ preventScroll: true });
  target.scrollIntoView();
}

// A run in full. Its line is JSON, or else JSON in gzip and base64.
async function load(task, run) {
  const line = lines.texts[task.firstText + task.runs.indexOf(run)];
  if (!line) return withoutText(run);
  if (line.startsWith("{")) return JSON.parse(line);
  const packed = new Blob([Uint8Array.from(atob(line), (character) => character.charCodeAt(0))]);
  return new Response(packed.stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// What the drawing knows of a run whose text did not fit: the risks, unless steps were abandoned.
function withoutText(run) {
  const steps = run.numbers ? [] : run.risks.map((risk, parent) => ({ parent, risk }));
  return { steps, after: [], acts: [], leftOut: LEFT_OUT };
}

function loaded(task, run) {
  return (run.whole ??= load(task, run).then((whole) => ({ ...whole, name: task.firstText + task.runs.indexOf(run) })));
}

async function followAddress() {
  const at = address.read(), turn = ++shown.turn, index = Math.max(taskNames.indexOf(at.task), 0);
  const sortBy = [...byId("sort-choice").options].find((option) => option.text === at.sort)?.value ?? "";
  const isNew = index !== shown.index;
  if (isNew) showTask(index);
  const { task } = shown;
  if (isNew || sortBy !== shown.sortBy) drawAlignment(task, sortBy, choose);
  byId("sort-choice").value = shown.sortBy = sortBy;
  fill(byId("task-finding"), task.finding, task.of > task.runs.length && ` ${task.runs.length} of its ${task.of} runs are drawn.`);

  const usual = task.runs[task.parting[1]?.[0]] ?? task.runs.find((run) => run.ok === false) ?? task.runs[0];
  const run = (shown.run = task.runs.find((run) => run.id === at.run) ?? usual);
  const [whole, ...pair] = await Promise.all([run, ...task.parting.map(([row]) => task.runs[row])].map((each) => loaded(task, each)));
  if (turn !== shown.turn) return;
  drawParting(task, pair);
  const parting = run.columns.findIndex((column) => column >= (task.point ?? 0));
  const step = whole.steps[at.step - 1] ? Number(at.step) : stepNumber(run, parting < 0 ? Math.max(run.columns.length - 1, 0) : parting);
  markInAlignment(run, step);
  const spent = `${figure(run.values[1])} tokens${run.cost === null ? "" : `, ${dollars(run.cost)}`}${run.estimated ? " (estimated)" : ""}`;
  fill(byId("run-title"), labelBadge(run.ok), ` ${run.id} `, make("span", { class: "muted small" }, `${count(run.values[0], "step")}, ${spent}`));
  viewer.show(whole, step);
  const missing = [
    at.task && !taskNames.includes(at.task) && `This page does not draw the task ${at.task}, so it shows its first task. `,
    at.run && at.run !== run.id && `This page has no run ${at.run} of this task, so it shows ${run.id}. `,
    at.step && whole.steps.length > 0 && !whole.steps[at.step - 1] && `This run has no step ${at.step}. `,
  ].filter(Boolean);
  fill(byId("not-found"), missing);
  if (missing.length) {
    moveTo("not-found");
  } else if (history.state?.scrollY === undefined) {
    moveTo(at.at);
  } else {
    document.links[history.state.link]?.focus({ preventScroll: true });
    scrollTo(0, history.state.scrollY);
  }
}

function showTask(index) {
  Object.assign(shown, { index, task: JSON.parse(lines.drawings[index]) });
  byId("task-choice").value = index;
  drawStates(shown.task);
}

// The passing and the failing step at which the runs part.
function drawParting(task, pair) {
  redraw(byId("parting"), shown.index, () => task.parting.map(([row, number], side) => {
    const run = task.runs[row], step = pair[side].steps[number - 1];
    const link = make("a", { href: address.link({ task: taskNames[shown.index], run: run.id, step: step && number, at: "run" }) }, `${run.id}, step ${number}`);
    const text = step ? stepText(pair[side], { ...step, before: [] }) : make("p", { class: "muted" }, pair[side].leftOut ?? "The run had ended.");
    return make("div", { class: tone(run.ok) }, make("p", {}, labelBadge(run.ok), " ", link), make("div", { class: "step" }, text));
  }));
}

for (const key of document.querySelectorAll("[data-kind]")) key.textContent = LETTERS[key.dataset.kind];
addEventListener("click", (event) => {
  const link = event.target.closest('a[href^="#"]');
  if (!link || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  const parts = Object.fromEntries(new URLSearchParams(link.hash.slice(1)));
  go(parts.task ? parts : { ...address.read(), ...parts });
});
byId("task-choice").onchange = ({ target }) => go({ task: taskNames[target.value], sort: address.read().sort });
byId("sort-choice").onchange = ({ target }) => go({ ...address.read(), at: null, sort: target.value && target.selectedOptions[0].text }, true);
addEventListener("popstate", followAddress);
if (lines.drawings[0]) followAddress();
