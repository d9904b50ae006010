// One run: its risk curve, with any branches and interventions, and the text of the chosen step.
function nodesOf(run) {
  const nodes = [];
  for (const [parent, risk, survived] of run.tree ?? run.risks.map((risk, i) => [i, risk, true])) {
    const before = nodes[parent - 1];
    nodes.push({ number: nodes.length + 1, before, depth: (before?.depth ?? 0) + 1, risk, survived });
  }
  return nodes;
}

function showRun(run, node) {
  if (view.run !== run) drawRisk((view.run = run));
  mark(byId("risk"), run.dots[node?.number - 1]);
  if (!node) return byId("step").replaceChildren("This run has no steps.");
  const text = view.texts?.[view.task.runs.indexOf(run)][node.number];
  const move = node.survived ? run.moves[node.depth - 1] : undefined;
  const did = move === undefined ? visible(text?.[3] ?? "") : moveName(move);
  const title = [`Step ${node.number}${node.survived ? "" : " (abandoned)"}`, did, `risk ${node.risk}%`].filter(Boolean).join(" · ");
  const missing = view.texts ? "This step's text was not recorded." : "This task's text is left out, to keep the page small. Run guardrail analyze with --task to see it.";
  const parts = text
    ? ["Thought", "Command", "Output"].flatMap((name, i) => [make("h4", {}, name), make("pre", { tabindex: 0 }, visible(text[i]) || "(none)")])
    : [make("p", { class: "muted" }, missing)];
  byId("step").replaceChildren(make("h3", {}, title), ...parts);
}

function drawRisk(run) {
  const { nodes, acts = [] } = run;
  const [left, right, top, bottom] = [44, 508, 24, 214];
  const x = (number) => left + ((right - left) * (number - 0.5)) / Math.max(nodes.length, 1);
  const y = (risk) => bottom - ((bottom - top) * risk) / 100;
  const at = (node) => [x(node.number), y(node.risk)];
  const kept = (node) => (node.survived ? "" : " abandoned");
  const axes = [0, 25, 50, 75, 100].flatMap((risk) => [
    make("line", { x1: left, x2: right, y1: y(risk), y2: y(risk), class: "grid" }),
    make("text", { x: left - 6, y: y(risk), class: "end muted" }, `${risk}%`),
  ]);
  const every = [1, 2, 5, 10, 20, 50, 100, 500].find((n) => nodes.length / n <= 14) ?? 2000;
  const ticks = nodes.filter(({ number }) => number % every === 0).map(({ number }) => make("text", { x: x(number), y: bottom + 14, class: "middle muted" }, number));
  const links = nodes.filter((node) => node.before).map((node) => {
    const [[x1, y1], [x2, y2]] = [at(node.before), at(node)];
    return make("line", { x1, y1, x2, y2, class: `link${kept(node)}` });
  });
  run.dots = nodes.map((node) => {
    const [cx, cy] = at(node), label = `Step ${node.number}${kept(node)}, risk ${node.risk}%`;
    const dot = make("circle", { cx, cy, r: nodes.length > 80 ? 2.5 : 4.5, class: `dot${kept(node)}`, role: "button", tabindex: -1, "aria-label": label }, make("title", {}, label));
    dot.onclick = () => choose(run, node.number);
    return dot;
  });
  const flags = acts.filter(([step]) => nodes[step - 1]).flatMap(([step, action], i) => {
    const [cx, cy] = at(nodes[step - 1]), anchor = cx > right - 60 ? "end" : "middle";
    return [make("text", { x: cx, y: cy - 13, class: "act middle" }, "▼"), make("text", { x: cx, y: Math.max(cy - 28 - 13 * (i % 2), 7), class: `act ${anchor}` }, visible(action))];
  });
  // A journal's risks may come from another classifier than today's threshold.
  const level = y(byId("risk").dataset.alarm);
  const alarm = run.tree ? [] : [make("line", { x1: left, x2: right, y1: level, y2: level, class: "alarm" }), make("text", { x: left + 4, y: level - 9, class: "muted" }, "alarm")];
  const caption = make("text", { x: (left + right) / 2, y: bottom + 34, class: "middle muted" }, "risk of failure, by step");
  byId("risk").replaceChildren(make("svg", { viewBox: `0 0 520 ${bottom + 44}` }, ...axes, ...ticks, caption, ...alarm, ...links, ...run.dots, ...flags));
  byId("risk-note").textContent = nodes.some((node) => !node.survived) ? "Dashed branches were abandoned. A line leads back to the step that a branch began from." : "";
  const cost = run.cost === null ? "" : `, $${run.cost}`;
  const spent = `${run.values[1].toLocaleString("en")} tokens${run.estimated ? " (estimated)" : ""}${cost}`;
  byId("run-title").replaceChildren(badge(run.ok), ` ${visible(run.id)} `, make("span", { class: "muted small" }, `${run.values[0]} steps, ${spent}`));
  byId("acts").replaceChildren(...acts.map(([step, action, rule, reason]) => make("li", {}, make("b", {}, `Step ${step}: ${visible(action)}`), visible(` by rule ${rule}: ${reason}`))));
}
