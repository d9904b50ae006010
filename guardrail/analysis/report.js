// The report shows the task, the run and the step that its address names.
const lines = { drawings: byId("drawings").textContent.split("\n"), texts: byId("texts").textContent.split("\n") };
const LEFT_OUT = "This run's text is left out, to keep the page small. Run guardrail analyze with --task, or guardrail view, to see it.";
const taskNames = [...byId("task-choice").options].map((option) => decodeURIComponent(option.dataset.name));
const shown = { turn: 0, index: null, task: null, sortBy: null, run: null };
const viewer = new RunViewer((step, byKey) => choose(shown.run, step, byKey));

// Steps that the keyboard passes through leave one entry in the history.
function choose(run, step, byKey) {
  address.go({ task: taskNames[shown.index], sort: address.read().sort, run: run.id, step }, byKey);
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
  fill(byId("task-finding"),
    at.task && !taskNames.includes(at.task) && make("b", {}, `This page does not draw ${at.task}, so it shows its first task. `),
    task.finding, task.of > task.runs.length && ` ${task.runs.length} of its ${task.of} runs are drawn.`);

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
  if (at.at) byId(at.at)?.scrollIntoView();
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
for (const link of document.querySelectorAll("nav a")) {
  link.onclick = (event) => {
    event.preventDefault();
    const at = new URLSearchParams(link.hash.slice(1)).get("at");
    address.go({ ...address.read(), at });
    byId(at).tabIndex = -1;
    byId(at).focus();
    byId(at).scrollIntoView();
  };
}
byId("task-choice").onchange = ({ target }) => address.go({ task: taskNames[target.value], sort: address.read().sort });
byId("sort-choice").onchange = ({ target }) => address.go({ ...address.read(), at: null, sort: target.value && target.selectedOptions[0].text }, true);
addEventListener("popstate", followAddress);
if (lines.drawings[0]) followAddress();
