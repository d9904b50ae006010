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
