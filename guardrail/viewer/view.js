// The list of runs and one run's page. Both ask the server for news twice a second.
const POLL_MS = 500, SETTLE_MS = 800, FIRST_ROWS = 25, MORE_ROWS = 100;
const FILTERS = ["text", "since", "state", "rule", "held", "tag"];
const shown = { turn: 0, key: null, summary: null, run: null, version: "", holdoutOf: null, scroll: 0 };
const viewer = new RunViewer(
  (step, byKey) => address.go({ ...address.read(), step }, byKey),
  ({ step, rule, action, details }, wrong) => act("mark", { key: shown.key, step, rule, action, call_id: details.call_id, wrong }),
);

async function request(path, options) {
  // `origin` leaves out any password in the page's own URL, with which a fetch is refused.
  const response = await fetch(`${location.origin}/view/${path}`, options);
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error.message), { refused: true });
  return body;
}

async function act(name, body) {
  const options = { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  const [done, message] = await request(name, options).then((reply) => [true, reply.message], (error) => [false, `Not done: ${error.message}`]);
  fill(byId("status"), message);
  clearTimeout(shown.statusTimer);
  shown.statusTimer = setTimeout(() => fill(byId("status")), 6000);
  await update();
  return done;
}

// An answer is dropped if the page has asked again since, so that it cannot show under another address.
async function update() {
  const turn = ++shown.turn, at = address.read();
  const query = at.run ? { key: at.run, version: shown.version } : { ...at, rows: at.rows ?? FIRST_ROWS };
  let news, problem;
  try {
    news = await request(`${at.run ? "run" : "runs"}?${new URLSearchParams(query)}`);
  } catch (error) {
    problem = error.refused ? error.message : "The server does not answer, so this page may be out of date.";
  }
  if (turn !== shown.turn) return;
  redraw(byId("offline"), problem ?? null, () => problem);
  byId("offline").hidden = !problem;
  if (problem) return;
  drawSteering(news, at);
  if (at.run) drawRun(news);
  else drawFleet(news, at);
}

async function poll() {
  try {
    if (!document.hidden) await update();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

async function followAddress() {
  const at = address.read(), key = at.run ?? null, left = shown.key;
  if (key && key === left) return showStep();
  if (key && !left) shown.scroll = scrollY;
  Object.assign(shown, { key, run: null, version: "" });
  byId("fleet").hidden = Boolean(key);
  byId("run").hidden = !key;
  byId("run-body").hidden = true;
  redraw(byId("run-head"), null, () => []);
  byId("back").href = address.link({ ...at, run: null, step: null });
  byId("steering").reset();
  for (const field of byId("filters").elements) setField(field, at[field.name] ?? "");
  if (key) {
    scrollTo(0, 0);
    byId("back").focus();
  } else if (left) {
    scrollTo(0, shown.scroll);
    byId("runs").querySelector(`[data-key="${CSS.escape(left)}"]`)?.focus({ preventScroll: true });
  }
  await update();
}

// A link may hold a value that a menu does not offer.
function setField(field, value) {
  if (field.options && ![...field.options].some((option) => option.value === value)) field.append(make("option", { value }, value || "any"));
  if (field.value !== value) field.value = value;
}

function drawSteering({ paused, steerable, waiting }, at) {
  byId("paused").hidden = !paused;
  Object.assign(byId("pause"), { hidden: !steerable, onclick: () => act("pause", { paused: !paused }) });
  redraw(byId("pause"), paused, () => (paused ? "Resume interventions" : "Pause interventions"));
  document.title = `${waiting.length ? `(${waiting.length} waiting) ` : ""}Runs · guardrail`;
  // Buttons that have just moved take no click, or one meant for another question could approve this one.
  const asked = waiting.map(({ question }) => question.id).join();
  if (shown.asked && asked !== shown.asked) {
    byId("questions").inert = true;
    setTimeout(() => (byId("questions").inert = false), SETTLE_MS);
  }
  shown.asked = asked;
  redraw(byId("questions"), [waiting, filtersOf(at)], () => waiting.map(({ key, run_id, question }) => {
    const button = (text, approved) => make(
      "button", { class: approved ? "primary" : "danger", "data-key": text + question.id, onclick: () => act("answer", { key, question: question.id, approved }) }, text);
    const until = new Date(1000 * question.deadline).toLocaleTimeString();
    return make("div", { class: "notice question bad" },
      make("div", {},
        make("a", { href: address.link({ ...filtersOf(at), run: key }) }, run_id), " wants to call ", make("b", {}, question.tool), ". ",
        make("span", { class: "muted" }, `Rule ${question.rule}: ${question.reason}. Denied at ${until} if nobody answers.`),
        make("pre", { tabindex: 0 }, JSON.stringify(question.arguments))),
      button("Approve", true), button("Deny", false));
  }));
}

const filtersOf = (at) => Object.fromEntries(FILTERS.filter((name) => at[name]).map((name) => [name, at[name]]));
const costOf = ({ cost, estimated }) => (cost === null ? "" : `${estimated ? "~" : ""}${dollars(cost)}`);
const tokensOf = ({ tokens, estimated }) => `${estimated ? "~" : ""}${figure(tokens)}`;
const timeOf = (iso) => new Date(iso).toLocaleString([], { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hour12: false });
const stateBadge = ({ state }) => badge(state, { running: true, waiting: false, crashed: false, stopped: false }[state]);

function verdictBadge({ verdict, success, accepted }) {
  const ok = success ?? accepted;
  return verdict && badge(`${ok ? "✓" : "✗"} ${verdict}`, ok);
}

// `columns` maps each heading to whether it holds figures.
function table(columns, rows) {
  const names = Object.keys(columns), style = (name) => columns[name] && "figure";
  return make("div", { class: "scroll" }, make("table", {},
    make("thead", {}, make("tr", {}, names.map((name) => make("th", { scope: "col", class: style(name) }, name)))),
    make("tbody", {}, rows.map((row) => make("tr", {}, row.map((cell, i) => make("td", { class: style(names[i]), "data-name": names[i] }, cell === "" ? null : cell)))))));
}

function drawFleet({ runs, totals, rules, faults, all }, at) {
  const filters = filtersOf(at);
  redraw(byId("tiles"), totals, () => tiles(totals));
  redraw(byId("runs"), [runs, totals.runs, at], () => runList(runs, totals.runs, all, at));
  redraw(byId("filters").rule, rules, () => ["", ...rules].map((value) => make("option", { value }, value || "any")));
  setField(byId("filters").rule, at.rule ?? "");
  redraw(byId("faults"), faults, () => faults.length > 0 &&
    make("details", { class: "notice bad" }, make("summary", {}, `Left out: ${count(faults.length, "part")} of the logs that cannot be read`), faults.map((fault) => make("p", {}, fault))));
  redraw(byId("rules"), [totals.rules, filters], () => ruleTable(totals.rules, filters));
  redraw(byId("costs"), totals.models, () => [
    table({ "Last model": false, Runs: true, Steps: true, Tokens: true, Cost: true }, totals.models.map((row) =>
      [row.model ?? "not recorded", figure(row.runs), figure(row.steps), tokensOf(row), costOf(row) || "unknown"])),
    totals.estimated > 0 && make("p", { class: "muted small" }, `~ is estimated from the text, in ${count(totals.estimated, "run")} without the provider's usage.`),
  ]);
  updateHoldout(JSON.stringify([all, totals.passed, totals.failed, at.since, at.tag]), filters);
}

function tiles({ runs, states, passed, failed, interventions, rules, unpriced, ...spent }) {
  const tile = (name, value, note) => make("div", {}, make("dt", {}, name), make("dd", {}, value, make("small", {}, note)));
  const wrong = rules.reduce((sum, rule) => sum + rule.marked_wrong, 0), held = rules.reduce((sum, rule) => sum + rule.held, 0);
  return [
    tile("Runs", figure(runs), Object.entries(states).map(([state, number]) => `${figure(number)} ${state}`).join(", ")),
    tile("Passed", passed + failed ? `${figure(passed)} of ${figure(passed + failed)}` : "–", `${figure(runs - passed - failed)} without a label`),
    tile("Interventions", figure(interventions), `${figure(held)} held back, ${figure(wrong)} marked wrong`),
    tile("Cost", costOf(spent) || "unknown", `${tokensOf(spent)} tokens${spent.cost !== null && unpriced ? `; ${count(unpriced, "run")} with no price` : ""}`),
  ];
}

function runList(runs, matching, all, at) {
  if (!matching) return make("p", {}, all ? ["No run matches. ", make("a", { href: "#" }, "Show all")] : "No runs yet. Each appears here after its first step.");
  const rows = runs.map((run) => {
    const times = new Map();
    for (const { rule, action } of run.fired) times.set(`${rule}: ${action}`, (times.get(`${rule}: ${action}`) ?? 0) + 1);
    const about = [run.task_id, run.prompt].filter(Boolean).join(" · ");
    return [
      [make("a", { href: address.link({ ...at, run: run.key }), "data-key": run.key, title: run.run_id }, run.run_id), make("small", { title: about }, about)],
      [stateBadge(run), make("small", {}, run.attention || (run.held_out && "held out"))],
      run.model ?? "", figure(run.steps),
      run.risk === null ? "" : make("span", { class: run.alarm && "alarming" }, `${run.alarm ? "▲ " : ""}${Math.round(100 * run.risk)}%`),
      [...times].map(([name, number]) => (number > 1 ? `${name} ×${number}` : name)).join(", "),
      verdictBadge(run), costOf(run), timeOf(run.started),
    ];
  });
  const more = () => address.go({ ...at, rows: runs.length + MORE_ROWS }, true);
  return [
    table({ Run: false, State: false, Model: false, Steps: true, Risk: true, Fired: false, Verdict: false, Cost: true, Started: true }, rows),
    make("p", { class: "muted" }, `${figure(runs.length)} of ${count(matching, "run")}, those that need attention first. `,
      runs.length < matching && make("button", { "data-key": "more", onclick: more }, "Show more")),
  ];
}

function ruleTable(rules, filters) {
  if (!rules.length) return make("p", {}, "No rule has fired.");
  return table({ Rule: false, Action: false, Fired: true, "In runs": true, "Held back": true, "Marked wrong": true }, rules.map((row) => {
    const link = (text, held) => make("a", { href: address.link({ ...filters, rule: row.rule, held }), "data-key": [row.rule, row.action, held], onclick: () => scrollTo(0, 0) }, text);
    return [link(row.rule, row.fired ? null : "1"), row.action, figure(row.fired), figure(row.runs), row.held ? link(figure(row.held), "1") : 0, figure(row.marked_wrong)];
  }));
}

// The statistics take longer than the list, so they are asked for apart, and only when a label has changed.
async function updateHoldout(state, filters) {
  if (shown.holdoutOf === state || shown.holdoutPending) return;
  shown.holdoutPending = true;
  const answer = await request(`holdout?${new URLSearchParams(filters)}`).catch(() => null);
  Object.assign(shown, { holdoutPending: false, holdoutOf: answer && state });
  if (!answer) return;
  fill(byId("holdout"),
    answer.comparisons.map(({ verdict, sentence }) => make("p", {}, badge(verdict, { helps: true, hurts: false }[verdict]), " ", sentence)),
    answer.notes.map((note) => make("p", { class: "muted" }, note)));
}

function drawRun({ summary, run, version }) {
  Object.assign(shown, { summary, version, run: run ? { ...run, name: summary.key } : shown.run });
  const facts = [
    summary.task_id && `task ${summary.task_id}`, summary.model, count(summary.steps, "step"),
    `${figure(summary.tokens)} tokens${summary.cost === null ? "" : `, ${dollars(summary.cost)}`}${summary.estimated ? " (estimated)" : ""}`,
    summary.policy && `policy ${summary.policy}${summary.held_out ? " (held out)" : ""}`,
    summary.outcome !== "finished" && summary.outcome, `started ${timeOf(summary.started)}`,
    ...Object.entries(summary.tags).map(([name, value]) => (value === true ? name : `${name}=${typeof value === "string" ? value : JSON.stringify(value)}`)),
  ];
  redraw(byId("run-head"), summary, () => [
    make("h2", {}, summary.run_id, " ", stateBadge(summary), " ", verdictBadge(summary)),
    make("p", {}, summary.prompt), make("p", { class: "muted small" }, facts.filter(Boolean).join(" · ")),
  ]);
  redraw(byId("labelling"), summary.success, () => ["Label:", [["Pass", true], ["Fail", false]].map(([text, success]) =>
    make("button", { "data-key": text, "aria-pressed": String(summary.success === success), onclick: () => act("label", { key: shown.key, success }) }, text))]);
  byId("steering").hidden = !["waiting", "running", "unfinished"].includes(summary.state);
  byId("run-body").hidden = false;
  showStep();
}

// With no step in the address, the page follows the latest one that stands.
function showStep() {
  if (!shown.run) return;
  const { steps } = shown.run, wanted = Number(address.read().step);
  viewer.show(shown.run, steps[wanted - 1] ? wanted : steps.findLastIndex((step) => !step.abandoned) + 1 || steps.length);
}

byId("filters").onsubmit = (event) => event.preventDefault();
byId("filters").oninput = ({ target }) => {
  const at = address.read(), stillTyping = !target.options && Boolean(at[target.name]);
  address.go({ ...filtersOf(at), ...(target.name === "rule" && { held: null }), [target.name]: target.value }, stillTyping);
};
byId("steering").onsubmit = async (event) => {
  event.preventDefault();
  if (await act("nudge", { key: shown.key, text: event.target.text.value })) event.target.reset();
};
byId("stop").onclick = () => confirm("Stop this run? It cannot be started again.") && act("stop", { key: shown.key });
history.scrollRestoration = "manual";
addEventListener("popstate", followAddress);
followAddress().finally(() => setTimeout(poll, POLL_MS));
