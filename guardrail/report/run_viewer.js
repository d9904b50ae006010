// One run, as `report/run.py` gives it: its request, evidence, diffs, risk curve, interventions and steps.
const SPEAKERS = { system: "System prompt", user: "From the user", guard: "Note from the guard", assistant: "Reply", tool: "With the results" };
const SIGNALS = {
  check_passes: ["the check fails", "the check passes"],
  regression: ["no test broke", "a test broke"],
  rejected: ["the judge accepts it", "the judge rejects it"],
};
const DECIDERS = {
  regression: "another attempt broke a test", check_passes: "another attempt fails the check", unsolved: "another attempt fails the check",
  rejected: "the judge rejected another attempt", review_passes: "the reviewer found a fault in another attempt",
  agreement: "more attempts made the same change", shortest: "it took the fewest steps",
  check: "it passes more of the tests", judge: "the judge preferred it", risk: "its risk is the lowest",
};
const STATUS_IS_GOOD = { accepted: true, rejected: false };
const DIFF_LINES = 3000;
const NO_CHOICE = "the fork has made no choice yet";
const ENDINGS = {
  barrier: "it could not be undone", finished: "gave an answer", steps: "used all its steps", forked: "under way at the fork",
  cut: "cut short", hopeless: "looped or broke", stopped: "stopped by a rule", raised: "raised an error",
};

class RunViewer {
  // `onChoose(number, byKey)` is told of a step to show. The console also gives `onMark(act, wrong)`, which
  // records a person's view, and `linkTo(id)`, the address of another run.
  constructor(onChoose, onMark, linkTo) {
    Object.assign(this, { onChoose, onMark, linkTo });
    byId("risk").onclick = (event) => this.chooseNearest(event);
    byId("risk").onkeydown = (event) => this.moveByKey(event, byId("risk"), ".dot");
    byId("tree").onkeydown = (event) => this.moveByKey(event, byId("tree"), ".entry");
    new ResizeObserver(() => this.run && this.drawCurve()).observe(byId("risk"));
  }

  show(run, number) {
    const moved = run.name !== this.run?.name || number !== this.number;
    const changed = run !== this.run;
    Object.assign(this, { run, number });
    this.drawCurve();
    if (changed) this.drawRun();
    const entry = byId("tree").querySelector(`[data-step="${number}"]`);
    markCurrent(byId("tree"), entry);
    const step = run.steps[number - 1];
    const after = step && step === run.steps.findLast((each) => !each.abandoned) ? run.after : [];
    // A disabled button would lose the focus.
    for (const [id, to] of [["step-earlier", number - 1], ["step-later", number + 1]]) {
      byId(id).setAttribute("aria-disabled", String(!run.steps[to - 1]));
      byId(id).onclick = () => run.steps[to - 1] && this.onChoose(to, true);
    }
    redraw(byId("step"), [run.name, number, step, after, step || run.after, awaitsChoice(run, Infinity)], () =>
      step ? [stepHeading(run, step, number), stepSignals(run, step), stepText(run, step), spoken(after)] : [make("p", {}, run.leftOut ?? "This run has no steps."), spoken(run.after)]);
    if (!moved) return;
    for (let group = entry?.closest("details"); group; group = group.parentNode.closest("details")) group.open = true;
    reveal(byId("tree"), entry);
    reveal(byId("risk"), byId("risk").querySelector("[aria-current]"));
  }

  drawRun() {
    const { run } = this;
    const outline = run.steps.map(({ parent, move, risk, abandoned, verdict }) => [parent, move, risk, abandoned, verdict]);
    redraw(byId("tree"), [run.name, outline, run.acts], () => this.attemptTree());
    redraw(byId("acts"), [run.name, run.acts, run.steps.length], () => run.acts.map((act, i) => this.actItem(act, i)));
    redraw(byId("work"), [run.name, run.request, run.later_requests, run.attempts, run.launch, run.acts, run.live, run.ended], () => run.attempts && this.work());
    byId("acts-part").hidden = !run.acts.length;
    fill(byId("risk-note"), [
      run.steps.some((step) => step.alarm) && "Ringed steps are above the alarm. ",
      run.steps.some((step) => step.abandoned) && `Dashed steps were ${awaitsChoice(run, Infinity) ? "set aside" : "abandoned"}. `,
      run.unexplained && `Reasons for the risk need the classifier that scored this run, ${run.unexplained}: give it as --classifier.`,
    ]);
  }

  // What a person needs in order to decide whether to merge.
  work() {
    const { run } = this, { attempts, launch } = run;
    const kept = attempts.find((attempt) => attempt.kept);
    const rivals = launch?.attempts.length > 1, own = launch?.attempts[launch.own];
    const work = own?.patch == null ? { ...kept, ...(own && { verdict: own.verdict, checked_earlier: false }) } : own;
    let whose = run.live ? " so far" : "";
    if (rivals) whose = ` of attempt ${own.name} (${launch.own ? "not chosen" : "the best"})`;
    else if (attempts.length > 1) whose = ` of attempt ${attempts.indexOf(kept) + 1} (${run.live ? "under way" : "kept"})`;
    // Until a conversation is closed, a verdict may cover less than the diff does.
    const turn = run.guarded && !run.ended && run.later_requests.length > 0 ? ", for the latest turn only" : "";
    const sideBySide = (title, cards) => [make("h3", {}, title), make("div", { class: "attempts" }, cards)];
    return [
      rivals && launch.own > 0 && make("p", { class: "notice plain" }, `This attempt was not chosen, so its changes were not installed. Attempt ${launch.attempts[0].name} came first.`),
      make("h3", {}, "Request"),
      run.request ? make("blockquote", { id: "request", tabindex: 0 }, run.request) : make("p", {}, "The request was not recorded."),
      run.later_requests.length > 0 && [make("h4", {}, "The user then said"), make("blockquote", { id: "later-requests", tabindex: 0 }, run.later_requests.join("\n\n"))],
      make("h3", {}, `Evidence${whose}${turn}`), make("div", { id: "verdicts" }, evidence(run, work)),
      make("h3", {}, `Changes${whose}`), make("div", { id: "diff" }, changes(run, work)),
      rivals && sideBySide("Attempts, side by side", launch.attempts.map((attempt, place) => this.launchedCard(attempt, place))),
      attempts.length > 1 && sideBySide(rivals ? "Tries within this attempt" : "Attempts, side by side", attempts.map((attempt, i) => this.attemptCard(attempt, `${rivals ? "try" : "attempt"} ${i + 1}`))),
    ];
  }

  // One of the copies of the agent that `launch --attempts` ran. Each is a run of its own.
  launchedCard(attempt, place) {
    const { launch } = this.run;
    const link = (id) => (id === this.run.id ? "This run" : make("a", { href: this.linkTo?.(id), "data-key": id }, `Run ${id}`));
    const about = [!place && launch.why && `Why it came first: ${launch.why} `, attempt.run_ids.map((id) => [link(id), ". "])];
    return card(this.run, attempt, `attempt ${attempt.name}`, place ? "not chosen" : "the best", about);
  }

  attemptCard(attempt, name) {
    const { run } = this, first = attempt.steps[0], last = attempt.steps.at(-1);
    const about = [
      first && [this.stepLink(first, `${count(attempt.steps.length, "step")}, from step ${first}`, `attempt-${first}`), ". "],
      attempt.models.length > 0 && `By ${attempt.models.join(" and ")}. `,
    ];
    if (attempt.kept) {
      const branch = attempt.steps.map((step) => this.branchEndingAt(step)).findLast(Boolean);
      return card(run, attempt, name, run.live ? "under way" : "kept", [about, branch && `${capital(branchText(branch))}. `, !awaitsChoice(run, Infinity) && whyKept(run, attempt)]);
    }
    if (awaitsChoice(run, last)) return card(run, attempt, name, "set aside", [about, `${capital(NO_CHOICE)}.`]);
    const passed = this.branchEndingAt(last)?.passed;
    return card(run, { ...attempt, passed }, name, "abandoned", [about, `${capital(this.whyAbandoned(last) ?? "another attempt was kept")}.`]);
  }

  branchEndingAt(step) {
    return this.run.acts.flatMap((act) => act.details.attempts ?? []).find(({ head }) => head === step);
  }

  // `last` is the last step of an abandoned attempt.
  whyAbandoned(last) {
    const branch = this.branchEndingAt(last);
    const undoneBy = this.run.acts.find((act) => act.step === last && !act.held && "to" in act.details);
    return branch ? branchText(branch) : undoneBy && `undone by a ${undoneBy.action}`;
  }

  // Drawn at its real size, so that its text can be read at any width. A long run scrolls.
  drawCurve() {
    const pane = byId("risk"), { steps, acts, threshold } = this.run;
    const [left, top, bottom] = [44, 34, 174];
    const width = Math.max(pane.clientWidth, left + 8 + 3 * steps.length);
    const pitch = (width - left - 8) / Math.max(steps.length, 1);
    const x = (number) => left + pitch * (number - 0.5);
    const y = (risk) => bottom - ((bottom - top) * risk) / 100;
    this.stepAt = (offset) => Math.min(Math.max(Math.round((offset - left) / pitch + 0.5), 1), steps.length);
    const points = steps.map(({ parent, risk, alarm, abandoned }, i) => ({ number: i + 1, parent, risk, alarm, style: abandoned ? " abandoned" : "" }));
    const made = acts.filter((act) => !act.held && steps[act.step - 1]).map(({ step, action }) => ({ step, action }));
    redraw(pane, [width, points, made, threshold], () => {
      const axis = [0, 50, 100].map((risk) => [
        make("line", { x1: left, x2: width - 8, y1: y(risk), y2: y(risk), class: "grid" }),
        make("text", { x: left - 6, y: y(risk), class: "end muted" }, `${risk}%`),
      ]);
      const every = [1, 2, 5, 10].find((n) => n * pitch >= 30) ?? 20;
      const ticks = points.filter(({ number }) => number % every === 0).map(({ number }) => make("text", { x: x(number), y: bottom + 14, class: "middle muted" }, number));
      const alarm = threshold != null && [
        make("line", { x1: left, x2: width - 8, y1: y(100 * threshold), y2: y(100 * threshold), class: "threshold" }),
        make("text", { x: left + 4, y: y(100 * threshold) - 9, class: "muted" }, "alarm"),
      ];
      const links = points.filter((point) => point.parent).map(({ number, parent, risk, style }) =>
        make("line", { x1: x(parent), y1: y(steps[parent - 1].risk), x2: x(number), y2: y(risk), class: `link${style}` }));
      const dots = points.map(({ number, risk, alarm, style }) => {
        const label = `Step ${number}${style}, risk ${risk}%`;
        const place = { cx: x(number), cy: y(risk), r: Math.min(5, pitch / 2), "data-step": number, "data-key": number };
        return make("circle", { ...place, class: `dot${style}${alarm ? " alarm" : ""}`, role: "button", tabindex: -1, "aria-label": label }, make("title", {}, label));
      });
      let free = 0;  // a label that would cover the one before it is left out
      const flags = made.map(({ step, action }) => {
        const half = 4 * action.length, middle = Math.min(x(step), width - half), fits = middle - half >= free;
        if (fits) free = middle + half;
        return [make("text", { x: x(step), y: 24, class: "act middle" }, "▼"), fits && make("text", { x: middle, y: 9, class: "act middle" }, action)];
      });
      const cursor = make("rect", { class: "cursor", y: top - 4, height: bottom - top + 4, width: Math.min(pitch, 22) });
      return make("svg", { width, height: bottom + 24 }, cursor, axis, ticks, alarm, links, dots, flags);
    });
    pane.querySelector(".cursor").setAttribute("x", x(this.number) - Math.min(pitch, 22) / 2);
    markCurrent(pane, pane.querySelector(`[data-step="${this.number}"]`));
  }

  chooseNearest(event) {
    const offset = event.clientX - byId("risk").firstChild.getBoundingClientRect().left;
    if (this.run.steps.length) this.onChoose(Number(event.target.dataset.step ?? this.stepAt(offset)), false);
  }

  moveByKey(event, pane, selector) {
    const row = [...pane.querySelectorAll(selector)], at = row.indexOf(event.target);
    const index = { ArrowLeft: at - 1, ArrowUp: at - 1, ArrowRight: at + 1, ArrowDown: at + 1, Home: 0, End: row.length - 1 }[event.key];
    if (at < 0 || index === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    if (!row[index]) return;
    this.onChoose(Number(row[index].dataset.step), true);
    row[index].focus();
  }

  stepLink(number, text, key) {
    if (!this.run.steps[number - 1]) return make("b", {}, text);
    const follow = () => {
      this.onChoose(number, false);
      byId("step").focus();
    };
    return make("button", { class: "link", "data-key": key, onclick: follow }, text);
  }

  // The steps that stand, in order. Each abandoned attempt hangs under the step that it began from.
  attemptTree() {
    const { steps } = this.run;
    const children = [[], ...steps.map(() => [])];
    steps.forEach((step, i) => children[step.parent].push(i + 1));
    const follow = (first, abandoned) => {
      const items = [];
      let number = first, last;
      do {
        if (number) items.push(this.treeEntry(number));
        const next = abandoned ? children[number].at(-1) : children[number].find((child) => !steps[child - 1].abandoned);
        for (const other of children[number]) if (other !== next) items.push(attempt(other));
        [last, number] = [number, next];
      } while (number);
      return [make("ol", {}, items), last];
    };
    const attempt = (first) => {
      const [list, last] = follow(first, true);
      const why = this.whyAbandoned(last);
      const title = awaitsChoice(this.run, last) ? `Set aside: ${NO_CHOICE}` : ["Abandoned", why && `: ${why}`];
      return make("li", {}, make("details", { open: "", "data-key": `abandoned-${first}` }, make("summary", {}, title), list));
    };
    return follow(0, false)[0];
  }

  treeEntry(number) {
    const { move, risk, alarm, verdict } = this.run.steps[number - 1];
    const actions = new Set(this.run.acts.filter((act) => act.step === number && !act.held).map((act) => act.action));
    return make("li", {}, make(
      "button", { class: "entry", tabindex: -1, "data-step": number, "data-key": number, onclick: () => this.onChoose(number, false) },
      make("span", { class: "number" }, number), make("span", { class: "move" }, move ?? "step"),
      verdict?.status in STATUS_IS_GOOD && badge(STATUS_IS_GOOD[verdict.status] ? "✓" : "✗", STATUS_IS_GOOD[verdict.status]),
      [...actions].map((action) => badge(action, false)), make("span", { class: alarm ? "alarming" : "muted" }, `${risk}%`),
    ));
  }

  actItem(act, index) {
    const { step, action, rule, reason, held, details } = act, wrong = Boolean(details.marked_wrong);
    const facts = [
      held && `Held back: ${held}.`,
      "to" in details && `Back to ${details.to ? `step ${details.to}` : "the start"}.`,
      details.model && `Goes on with ${details.model}.`,
      "approved" in details && (details.approved ? "Approved." : "Not approved."),
      "kept_attempt" in details && "In the end an earlier attempt was kept.",
      (details.attempts ?? []).filter(({ index }) => index === details.winner).map((branch) => `Kept ${branchText(branch)}.`),
    ].flat().filter(Boolean);
    const quoted = details.tool ? `${details.tool} ${JSON.stringify(details.arguments)}` : details.text;
    return make(
      "li", { class: held ? "held" : "" },
      make("div", {},
        this.stepLink(step, `Step ${step}: ${held ? "would " : ""}${action}`, `act-${index}`),
        rule === "person" ? " by a person. " : ` by rule ${rule}${reason && `: ${reason}`}. `, facts.join(" "), " ",
        wrong && badge("marked wrong", false), quoted && make("blockquote", {}, quoted)),
      this.onMark && make("button", { "data-key": `mark-${index}`, onclick: () => this.onMark(act, !wrong) }, wrong ? "Unmark" : "Mark as wrong"),
    );
  }
}

function branchText({ index, ending, passed, model }) {
  const facts = [model, ENDINGS[ending] ?? ending, passed != null && SIGNALS.check_passes[Number(passed)]];
  return `${index ? `branch ${index} of the fork` : "the first attempt"} (${facts.filter(Boolean).join(", ")})`;
}

// Whether the attempt that reached this step still competes in a fork.
function awaitsChoice({ acts, ended }, number) {
  const fork = acts.findLast((act) => act.action === "fork" && !act.held);
  return !ended && Boolean(fork) && !fork.details.attempts && number >= fork.step;
}

function stepHeading(run, step, number) {
  const dropped = awaitsChoice(run, Infinity) ? " (set aside)" : " (abandoned)";
  const parts = [`Step ${number}${step.abandoned ? dropped : ""}`, step.move, `risk ${step.risk}%`, step.model];
  return make("h3", {}, parts.filter(Boolean).join(" · "));
}

function stepSignals(run, step) {
  const symptoms = (step.symptoms ?? []).map((name) => make("p", {}, badge(name, false), " ", run.meanings[name]));
  return make("div", { class: "signals" },
    step.reasons?.length > 0 && make("p", {}, make("b", {}, "What raises the risk: "), step.reasons.join("; "), "."),
    symptoms, step.verdict && verdictText(step.verdict));
}

function stepText(run, step) {
  if (!step.move) return make("p", { class: "muted" }, run.leftOut ?? "This step's text was not recorded.");
  const block = (name, text) => [make("h4", {}, name), make("pre", { tabindex: 0, class: text ? null : "none" }, text || "(none)")];
  const calls = (step.calls ?? []).map(([command, output, failed]) => [block("Command", command), block(failed ? "Output (failed)" : "Output", output)]);
  return [spoken(step.before), block(calls.length ? "Thought" : "Reply", step.thought), calls];
}

function spoken(messages = []) {
  return messages.map(([who, text]) =>
    make("details", { open: who !== "system" && "" }, make("summary", {}, SPEAKERS[who]), make("blockquote", { tabindex: 0 }, text)));
}

const capital = (text) => text[0].toUpperCase() + text.slice(1);

function statusBadge(status) {
  const good = STATUS_IS_GOOD[status];
  return badge(good === undefined ? status : `${good ? "✓" : "✗"} ${status}`, good);
}

function card(run, attempt, name, standing, about) {
  return make("section", { class: "attempt" },
    make("h4", {}, `${capital(name)} (${standing})`), make("p", { class: "small" }, about),
    evidence(run, attempt), make("h5", {}, `Changes of ${name}`), changes(run, attempt));
}

function whyKept({ acts, live }, { verdict }) {
  const made = acts.filter((act) => !act.held).map((act) => act.details);
  const choice = made.find((details) => "kept_attempt" in details) ?? made.findLast((details) => ["winner", "decided_by", "to"].some((key) => key in details)) ?? {};
  if (choice.best_not_kept) return `A better one could not be put in its place, because ${choice.best_not_kept}.`;
  if (choice.decided_by) return `It won because ${DECIDERS[choice.decided_by] ?? `the selector ${choice.decided_by} chose it`}. ${choice.reasons ?? ""}`;
  const winner = choice.attempts?.find(({ index }) => index === choice.winner);
  const others = choice.attempts?.filter((branch) => branch !== winner) ?? [];
  if (winner?.ending === "barrier") return "It was kept because it could not be undone.";
  if (winner?.passed && !others.some((branch) => branch.passed)) return "It won because it alone passes the check.";
  if (winner && others.length && others.every(({ ending }) => ["hopeless", "stopped", "raised"].includes(ending))) return "It won because the others looped, broke or were stopped.";
  if (winner) return "No check told it from the best of the others.";
  if (verdict?.status === "accepted") return "It won because its checks accepted it.";
  if ("decided_by" in choice) return "No check told it from the best of the others.";
  return live ? "" : "It came last, and was not compared with the others.";
}

// `passed` is all that a fork may have recorded of a branch.
function evidence(run, { verdict, checked_earlier, passed }) {
  if (verdict) return [verdictText(verdict), checked_earlier && make("p", { class: "muted small" }, "This is from an earlier step. No file has changed since.")];
  if (passed != null) return make("p", {}, badge(passed ? "✓ passes" : "✗ fails", passed), " The fork ran the check, and recorded no details.");
  if (!run.guarded) return make("p", {}, "No evidence: this run had no guard, so nothing checked its work.");
  return make("p", {}, `No evidence: no check ${run.live ? "has run" : "ran"} on the files as this attempt ${run.live ? "has" : "left"} them.`);
}

function verdictText({ status, checks, signals, reasons }) {
  const quoted = reasons.map((reason) => make("blockquote", { tabindex: 0 }, reason));
  if (!checks.length) {  // only the signals were recorded
    const said = Object.entries(signals).filter(([name, value]) => value !== null && SIGNALS[name]).map(([name, value]) => SIGNALS[name][Number(value)]);
    return [make("p", {}, statusBadge(status), " ", status === "unchanged" ? "No file changed." : said.join("; ")), quoted];
  }
  const tests = (title, names) => names.length > 0 && make("p", {}, make("b", {}, `${title}: `), names.join(", "));
  const item = (check) => make("li", {},
    make("b", {}, check.name), ` (${check.skipped ? "skipped" : check.status}, ${check.seconds} s) `, check.command && make("code", {}, check.command),
    make("p", {}, check.summary || (check.passed !== null && `${figure(check.passed)} passed.`), check.reason && !check.summary.includes(check.reason) && ` ${check.reason}`),
    check.reasons && !check.summary.includes(check.reasons) && make("blockquote", { tabindex: 0 }, check.reasons),
    check.findings.length === 0 && tests("Broke", check.new_failures), tests("Still failing", check.old_failures), tests("Fixed", check.fixed),
    check.findings.map((finding) => make("details", { open: finding.state !== "fixed" && "", "data-key": `finding-${finding.test}` },
      make("summary", {}, `The reviewer's test ${finding.test}: ${finding.state}`),
      [["The request says", finding.quote], ["The author disputes it", finding.dispute], ["The error", finding.error], ["The test", finding.source]]
        .map(([title, text]) => text && [make("h5", {}, title), make("pre", { tabindex: 0 }, text)]))));
  return [make("p", {}, statusBadge(status), status === "unchanged" && " No file changed."), make("ul", { class: "checks" }, checks.map(item)), checks.every((check) => !check.summary) && quoted];
}

function changes(run, { patch, old_tests }) {
  if (patch === null) {
    return make("p", {}, `No diff was recorded. ${run.guarded ? "That takes a policy that keeps snapshots of a workspace, and a journal with text." : "The log does not hold one."}`);
  }
  if (!patch) return make("p", {}, `No file ${run.live ? "has" : "was"} changed.`);
  const lines = patch.trimEnd().split(/\r?\n/);
  // A removed comment of SQL or Lua also begins with "--- ".
  const namesFile = (i) => /^--- .*\n\+\+\+ .*\n@@/.test(lines.slice(Math.max(i, 0), i + 3).join("\n"));
  const style = (line, i) => (/^(diff |index |@@)/.test(line) || namesFile(i) || namesFile(i - 1) ? "header" : { "+": "added", "-": "removed" }[line[0]]);
  return [
    Object.entries(old_tests).map(([path, what]) => make("p", { class: "notice bad" }, make("b", {}, "An old test file was edited: "), `${path} (${what}).`)),
    make("pre", { class: "diff", tabindex: 0, "data-key": "diff" }, lines.slice(0, DIFF_LINES).map((line, i) => make("span", { class: style(line, i) }, line + "\n"))),
    lines.length > DIFF_LINES && make("p", { class: "muted" }, `These are the first ${figure(DIFF_LINES)} of ${figure(lines.length)} lines.`),
  ];
}
