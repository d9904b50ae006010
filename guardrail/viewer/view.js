// The list of runs and one run's page. Both ask the server for news twice a second.
const POLL_MS = 500;
const PATIENCE_MS = 4000;  // a server that takes longer is said not to answer
const GIVE_UP_MS = 30000;
const SETTLE_MS = 1000;  // how long Approve and Deny take no click after they appear or move
const FIRST_ROWS = 25;
const MORE_ROWS = 100;
const FILTERS = ["text", "since", "from", "to", "state", "rule", "held", "tag", "problem", "model"];
const SILENT = "The server does not answer, so this page may be out of date.";
// `origin` leaves out any password in the page's own URL, with which a fetch is refused.
const BASE = `${location.origin}${location.pathname.replace(/\/(view\/?)?$/, "")}/view/`;
const shown = { turn: 0, key: null, run: null, version: "", holdoutOf: null, list: null, pressed: null };
const viewer = new RunViewer(
  (step, byKey) => address.go({ ...address.read(), step }, byKey),
  ({ step, rule, action, details }, wrong) => act("mark", { key: shown.key, step, rule, action, call_id: details.call_id, wrong }),
  (id) => address.link({ ...filtersOf(address.read()), run: id }),
);

async function request(path, options) {
  const response = await fetch(BASE + path, { ...options, signal: AbortSignal.timeout(GIVE_UP_MS) });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error.message.replace(/^guardrail: /, "")), { refused: true });
  return body;
}

function showProblem(problem) {
  redraw(byId("offline"), problem ?? null, () => problem);
  byId("offline").hidden = !problem;
}

async function act(name, body) {
  const options = { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  let done = false;
  clearTimeout(shown.statusTimer);
  fill(byId("status"), "Sending…");
  try {
    fill(byId("status"), (await request(name, options)).message);
    done = true;
  } catch (error) {
    fill(byId("status"), error.refused ? `Not done: ${error.message}` : "The server did not answer, so this may not have been done.");
  }
  shown.statusTimer = setTimeout(() => fill(byId("status")), done ? 6000 : 15000);
  await update();
  return done;
}

// An answer is dropped if the page has asked again since, so that it cannot show under another address.
async function update() {
  const turn = ++shown.turn, at = address.read();
  const query = at.run ? { key: at.run, version: shown.version } : { ...queryOf(at), rows: at.rows ?? FIRST_ROWS };
  let news, problem;
  const slow = setTimeout(() => showProblem(SILENT), PATIENCE_MS);
  try {
    news = await request(`${at.run ? "run" : "runs"}?${new URLSearchParams(query)}`);
  } catch (error) {
    problem = error.refused ? error.message : SILENT;
  }
  clearTimeout(slow);
  await shown.pressed;
  if (turn !== shown.turn) return;
  showProblem(problem);
  if (problem) return;
  drawSteering(news, at);
  if (at.run) drawRun(news);
  else drawFleet(news, at);
  shown.afterDrawing?.();
  shown.afterDrawing = null;
}

// Days are those of the browser's time zone, and the day `to` is included.
function queryOf(at) {
  const { from, to, ...query } = filtersOf(at);
  const midnight = (day, later) => {
    const date = day ? new Date(`${day}T00:00`) : new Date();
    date.setHours(24 * later, 0, 0, 0);
    return isNaN(date) ? day : date.toISOString();
  };
  if (query.since === "today") query.since = midnight(null, 0);
  if (query.since === "yesterday") Object.assign(query, { since: midnight(null, -1), until: midnight(null, 0) });
  if (from) query.since = midnight(from, 0);
  if (to) query.until = midnight(to, 1);
  return query;
}

// Nothing is drawn between a press and its click, which would be lost if its button were replaced.
function holdDrawing() {
  shown.release?.();
  shown.pressed = new Promise((resolve) => (shown.release = resolve));
  setTimeout(shown.release, 10000);
}
addEventListener("pointerdown", holdDrawing, true);
addEventListener("keydown", (event) => event.key === " " && !event.repeat && holdDrawing(), true);
for (const name of ["pointerup", "pointercancel", "keyup", "contextmenu"]) addEventListener(name, () => setTimeout(shown.release, 150), true);

// A tap that was meant for something else must not answer a question. So the buttons wait until taps have ceased.
function settle() {
  const disable = (disabled) => byId("questions").querySelectorAll("button").forEach((button) => (button.disabled = disabled));
  disable(true);
  clearTimeout(shown.settling);
  shown.settling = setTimeout(() => {
    shown.settling = null;
    disable(false);
  }, SETTLE_MS);
}
addEventListener("pointerdown", () => shown.settling && settle(), true);

async function poll() {
  try {
    if (!document.hidden) await update();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

// Each entry of the history keeps its place on the page, for Back.
function keepPlace() {
  history.replaceState({ scrollY, focused: document.activeElement.dataset.key }, "");
  if (!shown.key) shown.list = history.state;
}
addEventListener("click", keepPlace, true);
addEventListener("scrollend", () => shown.afterDrawing || keepPlace());

async function followAddress() {
  const at = address.read(), key = at.run ?? null, left = shown.key;
  const place = history.state ?? (left && !key ? { ...shown.list, focused: left } : null);
  if (key && key === left) return showStep();
  Object.assign(shown, { key, run: null, version: "" });
  byId("fleet").hidden = Boolean(key);
  byId("run").hidden = !key;
  byId("run-body").hidden = true;
  redraw(byId("run-head"), null, () => []);
  byId("back").href = address.link({ ...at, run: null, step: null });
  byId("steering").reset();
  for (const field of byId("filters").elements) setField(field, at[field.name] ?? "");
  settle();
  if (key) {
    scrollTo(0, 0);
    byId("back").focus();
  }
  shown.afterDrawing = place && (() => {
    scrollTo(0, place.scrollY ?? 0);
    byId(key ? "run" : "fleet").querySelector(`[data-key="${CSS.escape(place.focused ?? "")}"]`)?.focus({ preventScroll: true });
  });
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
  redraw(byId("questions"), [waiting, filtersOf(at)], () => {
    queueMicrotask(settle);
    return waiting.map((each) => questionBox(each, at));
  });
}

function questionBox({ key, run_id, question }, at) {
  const answer = (approved) => act("answer", { key, question: question.id, approved });
  const button = (text, approved) => make("button", { class: approved ? "primary" : "danger", onclick: () => answer(approved) }, text);
  const until = new Date(1000 * question.deadline).toLocaleTimeString([], { hourCycle: "h23" });
  const fields = Object.entries(question.arguments ?? {}).map(([name, value]) => `${name}: ${typeof value === "string" ? value : JSON.stringify(value, null, 1)}`).join("\n");
  return make("div", { class: "notice question bad" },
    make("div", {},
      make("a", { href: address.link({ ...filtersOf(at), run: key }) }, run_id), " wants to call ", make("b", {}, question.tool), ". ",
      make("span", { class: "muted" }, `Rule ${question.rule}: ${question.reason}. Denied at ${until} if nobody answers.`),
      make("pre", {}, fields || "(no arguments)"),
      fields.includes("[redacted]") && make("p", { class: "small" }, "A part that looks like a secret is hidden.")),
    button("Approve", true), button("Deny", false));
}

const filtersOf = (at) => Object.fromEntries(FILTERS.filter((name) => at[name]).map((name) => [name, at[name]]));
const costOf = ({ cost, estimated }) => (cost === null ? "" : `${estimated ? "~" : ""}${dollars(cost)}`);
const tokensOf = ({ tokens, estimated }) => `${estimated ? "~" : ""}${figure(tokens)}`;
const yearOf = (date) => (date.getFullYear() === new Date().getFullYear() ? undefined : "numeric");
const timeOf = (iso) => new Date(iso).toLocaleString([], { year: yearOf(new Date(iso)), month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
const stateBadge = ({ state }) => badge(state, { running: true, waiting: false, crashed: false, stopped: false }[state]);

const withCode = (text) => text.split("`").map((part, i) => (i % 2 ? make("code", {}, part) : part));
const verdictBadges = ({ status, success }) => [status && statusBadge(status), success !== null && [" ", labelBadge(success)]];

// A link that narrows the list takes the focus to it.
const listLink = (filters, text) => make("a", { href: address.link(filters), "data-key": address.link(filters), onclick: () => setTimeout(() => focusOn(byId("runs"))) }, text);

// `columns` maps each heading to whether it holds figures.
function table(columns, rows) {
  const names = Object.keys(columns), style = (name) => columns[name] && "figure";
  return make("div", { class: "scroll" }, make("table", {},
    make("thead", {}, make("tr", {}, names.map((name) => make("th", { scope: "col", class: style(name) }, name)))),
    make("tbody", {}, rows.map((row) => make("tr", {}, row.map((cell, i) => make("td", { class: style(names[i]), "data-name": names[i] }, cell === "" ? null : cell)))))));
}

function drawFleet({ runs, totals, findings, remedy, rules, faults, all, labelled }, at) {
  const filters = filtersOf(at);
  redraw(byId("findings"), [findings, remedy, filters], () => findings.length > 0 && make("ul", { class: "findings" },
    findings.map(({ problem, sentence }) => make("li", {}, listLink({ ...filters, problem }, sentence))), remedy && make("li", {}, withCode(remedy.sentence))));
  redraw(byId("tiles"), totals, () => tiles(totals));
  redraw(byId("runs"), [runs, totals.runs, at], () => runList(runs, totals.runs, all, at));
  redraw(byId("filters").rule, rules, () => ["", ...rules].map((value) => make("option", { value }, value || "any")));
  setField(byId("filters").rule, at.rule ?? "");
  redraw(byId("faults"), faults, () => faults.length > 0 &&
    make("details", { class: "notice bad" }, make("summary", {}, `Left out: ${count(faults.length, "part")} of the logs that cannot be read`), faults.map((fault) => make("p", {}, fault))));
  redraw(byId("rules"), [totals.rules, filters], () => ruleTable(totals.rules, filters));
  redraw(byId("costs"), totals.models, () => [
    table({ Model: false, Runs: true, Steps: true, Tokens: true, Cost: true }, totals.models.map((row) =>
      [row.model ? listLink({ ...filters, model: row.model }, row.model) : "not recorded", figure(row.runs), figure(row.steps), tokensOf(row), costOf(row) || "unknown"])),
    totals.estimated > 0 && make("p", { class: "muted small" }, `~ is estimated from the text, in ${count(totals.estimated, "run")} without the provider's usage.`),
  ]);
  updateHoldout(JSON.stringify([labelled, totals.runs, filters]), queryOf(at));
}

function tiles({ runs, states, passed, failed, interventions, rules, unpriced, ...spent }) {
  const tile = (name, value, note) => make("div", {}, make("dt", {}, name), make("dd", {}, value, make("small", {}, note)));
  const wrong = rules.reduce((sum, rule) => sum + rule.marked_wrong, 0), held = rules.reduce((sum, rule) => sum + rule.held, 0);
  return [
    tile("Runs", figure(runs), Object.entries(states).map(([state, number]) => `${figure(number)} ${state}`).join(", ")),
    tile("Labelled as passed", passed + failed ? `${figure(passed)} of ${figure(passed + failed)}` : "–", `${figure(runs - passed - failed)} without a label`),
    tile("Interventions", figure(interventions), `${figure(held)} held back, ${figure(wrong)} marked wrong`),
    tile("Cost", costOf(spent) || "unknown", `${tokensOf(spent)} tokens${spent.cost !== null && unpriced ? `; ${count(unpriced, "run")} with no price` : ""}`),
  ];
}

function runList(runs, matching, all, at) {
  if (!matching) return make("p", {}, all ? ["No run matches. ", make("a", { href: "#" }, "Show all")] : "No runs yet. Each appears here after its first step.");
  const rows = runs.map((run) => {
    const times = new Map();
    for (const { rule, action } of run.fired) times.set(`${rule}: ${action}`, (times.get(`${rule}: ${action}`) ?? 0) + 1);
    const byRequest = run.prompt && /[0-9a-f]{8}/.test(run.run_id);  // such an id tells a person nothing
    const about = [run.task_id, byRequest ? run.run_id : run.prompt].filter(Boolean).join(" · ");
    const note = [run.attempt, run.attention, run.unreceived.includes("stop") && "stop not received yet", run.held_out && "held out"].filter(Boolean).join("; ");
    return [
      [make("a", { href: address.link({ ...at, run: run.key }), "data-key": run.key }, byRequest ? run.prompt : run.run_id), make("small", {}, about)],
      [stateBadge(run), make("small", {}, note)],
      run.model ?? "", figure(run.steps),
      run.risk === null ? "" : make("span", { class: run.alarm && "alarming" }, `${run.alarm ? "▲ " : ""}${Math.round(100 * run.risk)}%`),
      [...times].map(([name, number]) => (number > 1 ? `${name} ×${number}` : name)).join(", "),
      run.verdict ? [verdictBadges(run), run.evidence && make("small", {}, run.evidence.summary)] : "", costOf(run), timeOf(run.started),
    ];
  });
  const more = () => address.go({ ...at, rows: runs.length + MORE_ROWS }, true);
  return [
    table({ Run: false, State: false, Model: false, Steps: true, Risk: true, Fired: false, Verdict: false, Cost: true, Started: true }, rows),
    make("p", { class: "muted" }, `${figure(runs.length)} of ${count(matching, "run")}, those that need attention first. `,
      (at.problem || at.model) && [`Only those with ${[at.problem, at.model].filter(Boolean).join(" and ")}. `, make("a", { href: address.link({ ...at, problem: null, model: null }) }, "Show the others too"), " "],
      runs.length < matching && make("button", { "data-key": "more", onclick: more }, "Show more")),
  ];
}

function ruleTable(rules, filters) {
  if (!rules.length) return make("p", {}, "No rule has fired.");
  return table({ Rule: false, Action: false, Fired: true, "In runs": true, "Held back": true, "Marked wrong": true }, rules.map((row) => {
    const link = (text, held) => listLink({ ...filters, rule: row.rule, held }, text);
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
    answer.notes.map((note) => make("p", { class: "muted" }, withCode(note))));
}

function drawRun({ summary, run, version }) {
  const open = summary.policy !== null && summary.outcome === null;
  const live = open && summary.state !== "unfinished";
  if (run || live !== shown.run.live) shown.run = { ...(run ?? shown.run), name: summary.key, live };
  shown.version = version;
  const facts = [
    summary.task_id && `task ${summary.task_id}`, summary.models.filter((share) => share.steps).map((share) => share.model).join(" and "), count(summary.steps, "step"),
    `${figure(summary.tokens)} tokens${summary.cost === null ? "" : `, ${dollars(summary.cost)}`}${summary.estimated ? " (estimated)" : ""}`,
    summary.policy && `policy ${summary.policy}${summary.held_out ? " (held out)" : ""}`,
    summary.outcome !== "finished" && summary.outcome, summary.unanswered && "no final answer", `started ${timeOf(summary.started)}`,
    open && `last step ${timeOf(summary.written)}`, summary.state === "unfinished" && summary.attention,
    ...Object.entries(summary.tags).map(([name, value]) => (value === true ? name : `${name}=${typeof value === "string" ? value : JSON.stringify(value)}`)),
  ];
  redraw(byId("run-head"), summary, () => [
    make("h2", {}, summary.run_id, " ", stateBadge(summary), " ", verdictBadges(summary)),
    make("p", { class: "muted small" }, facts.filter(Boolean).join(" · ")),
    summary.unreceived.length > 0 && make("p", { class: "notice plain" }, `Sent, and not received by the run yet: ${summary.unreceived.join(", ")}.`),
  ]);
  redraw(byId("labelling"), summary.success, () => ["Label:", [["Pass", true], ["Fail", false]].map(([text, success]) =>
    make("button", { "data-key": text, "aria-pressed": String(summary.success === success), onclick: () => act("label", { key: shown.key, success }) }, text))]);
  if (!open && byId("steering").contains(document.activeElement)) focusOn(byId("run-head"), true);
  byId("steering").hidden = !open;
  byId("run-body").hidden = false;
  showStep();
}

// With no step in the address, the page follows the latest one that stands.
function showStep() {
  if (!shown.run) return;
  const { steps } = shown.run, wanted = Number(address.read().step);
  const missing = address.read().step && !steps[wanted - 1] ? `This run has no step ${address.read().step}.` : null;
  redraw(byId("not-found"), missing, () => missing && make("p", { class: "notice plain" }, missing));
  viewer.show(shown.run, steps[wanted - 1] ? wanted : steps.findLastIndex((step) => !step.abandoned) + 1 || steps.length);
}

byId("filters").onsubmit = (event) => event.preventDefault();
byId("filters").oninput = ({ target }) => {
  const at = address.read(), stillTyping = !target.options && Boolean(at[target.name]);
  const outdated = { rule: { held: null }, since: { from: null, to: null }, from: { since: null }, to: { since: null } }[target.name];
  address.go({ ...filtersOf(at), ...outdated, [target.name]: target.value }, stillTyping);
};
byId("steering").onsubmit = async (event) => {
  event.preventDefault();
  if (await act("nudge", { key: shown.key, text: event.target.text.value })) event.target.reset();
};
byId("stop").onclick = () => confirm("Stop this run? It cannot be started again.") && act("stop", { key: shown.key });
history.scrollRestoration = "manual";
addEventListener("popstate", followAddress);
followAddress().finally(() => setTimeout(poll, POLL_MS));
