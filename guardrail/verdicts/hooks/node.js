// Reports the tests of Jest, Vitest, Mocha and AVA. Node loads this into every process, where it adds options
// for the runner that the process is about to be. Mocha and node:test also load it as their reporter.
const fs = require("fs");
const path = require("path");

const { GUARDRAIL_REPORT: report, GUARDRAIL_ROOT: root, GUARDRAIL_FILES: listed } = process.env;
const files = (listed || "").split("\n").filter(Boolean);
const append = fs.appendFileSync; // tests patch it
const record = (fields) => append(report, JSON.stringify(fields) + "\n");
const relative = (file) => (file ? path.relative(root, file.replace(/^file:\/\//, "")) : "");
const describe = (error) => String((error && error.message) || error || "").slice(0, 2000);

function dropOptions(withValue, alone) {
  const words = process.argv;
  for (let at = words.length - 1; at > 1; at--) {
    const [name, value] = words[at].split("=");
    if (alone.includes(name)) words.splice(at, 1);
    else if (withValue.includes(name)) words.splice(at, value === undefined ? 2 : 1);
  }
}

function askForJson(runner) {
  const file = `${report}.${process.pid}.${Date.now()}.json`;
  record({ begin: runner, json: path.basename(file), root });
  return file;
}

const runners = {
  jest() {
    dropOptions(["--outputFile"], ["--json", "--watch", "--watchAll"]);
    // Jest takes a path as a regular expression, in which `[id].test.js` does not match itself.
    const isTest = (word) => /\.[cm]?[jt]sx?$/.test(word) && !/config/.test(word) && fs.existsSync(word);
    const exactly = (file) => `^${path.resolve(file).replace(/[^\w/-]/g, "\\$&")}$`;
    const words = process.argv;
    for (let at = 2; at < words.length && !words.includes("--runTestsByPath"); at++) {
      if (isTest(words[at]) && !/^--(find|setup|env|global|test[A-Z]|rep|res|filter)/.test(words[at - 1])) {
        words[at] = exactly(words[at]);
      } else if (words[at].startsWith("--findRelatedTests")) break;
    }
    words.splice(words[2] === "test" ? 3 : 2, 0, ...files.map((file) => exactly(path.join(root, file))));
    for (let at = words.length - 1; at > 1; at--) {
      if (/^(-b|--bail)(=|$)/.test(words[at])) words.splice(at, /^\d+$/.test(words[at + 1]) ? 2 : 1);
    }
    words.push("--bail=0", "--json", `--outputFile=${askForJson("jest")}`);
  },
  vitest() {
    if (["bench", "list", "init"].includes(process.argv[2])) return;
    dropOptions(["--bail", "--outputFile", "--outputFile.json"], []);
    const paths = files.map((file) => path.join(root, file));
    process.argv.splice(["run", "watch", "dev"].includes(process.argv[2]) ? 3 : 2, 0, ...paths);
    const output = `--outputFile.json=${askForJson("vitest")}`;
    process.argv.push("--bail=0", "--reporter=default", "--reporter=json", output);
  },
  mocha() {
    dropOptions(["--reporter", "-R"], ["--bail", "-b", "--watch", "-w"]);
    process.argv.push("--reporter", __filename);
    record({ begin: "mocha" });
  },
  ava() {
    dropOptions([], ["--fail-fast", "--verbose", "-v"]);
    process.argv.push("--tap", "--no-fail-fast");
  },
};

function join() {
  const program = fs.realpathSync(process.argv[1]);
  const found = /\/(jest|vitest|mocha|ava)(?:-cli)?\/(?:bin\/|entrypoints\/)?(?:_?\1|cli)(?:\.[cm]?js)?$/.exec(program);
  const name = /\/react-scripts\/scripts\/test\.js$/.test(program) ? "jest" : found && found[1];
  if (!name) return;
  process.env.GUARDRAIL_REPORTING = "1"; // a runner that a test starts is not the project's
  runners[name]();
}

function MochaReporter(runner) {
  const top = runner.suite;
  const neverBail = (suite) => [suite.bail(false), ...suite.suites.map(neverBail)];
  neverBail(top);
  if (files.length) {
    top.suites = top.suites.filter((suite) => files.includes(relative(suite.file)));
    top.tests = top.tests.filter((test) => files.includes(relative(test.file)));
  }
  const listen = (event, outcome) =>
    runner.on(event, (test, error) => {
      const file = relative(test.file || (test.parent && test.parent.file));
      const name = [file, ...(test.titlePath ? test.titlePath() : [test.fullTitle()])].join(" > ");
      if (error) console.log(`${name}\n${error.stack || error}`);
      record({ name, file, outcome: test.type === "hook" ? "not_loaded" : outcome, detail: describe(error) });
    });
  listen("pass", "passed");
  listen("fail", "failed");
  listen("pending", "skipped");
  runner.once("end", () => record({ end: "mocha" }));
}

async function* nodeTestReporter(events) {
  record({ begin: "node" });
  const open = [];
  const printed = {};
  for await (const { type, data } of events) {
    if (type === "test:stderr") printed[relative(data.file)] = (printed[relative(data.file)] || "") + data.message;
    if (type === "test:start") {
      open.length = data.nesting;
      open.forEach((parent) => (parent.hasChildren = true));
      open.push({ name: data.name });
    }
    if (type !== "test:pass" && type !== "test:fail") continue;

    const { error, type: kind } = data.details || {};
    const file = relative(data.file);
    const isGroup = kind === "suite" || (open[data.nesting] || {}).hasChildren;
    if (isGroup && (!error || error.failureType === "subtestsFailed")) continue;
    if (files.length && !files.includes(file)) continue;
    const isFile = data.nesting === 0 && relative(path.resolve(data.name)) === file;
    const titles = [...open.slice(0, data.nesting).map((parent) => parent.name), data.name];
    const test = { name: isFile ? file : [file, ...titles].join(" > "), file, outcome: "passed" };
    if (data.skip || data.todo) {
      Object.assign(test, { outcome: "skipped", detail: typeof data.skip === "string" ? data.skip : "" });
    } else if (error && isFile) {
      const said = /^\w*Error\b.*/m.exec(printed[file] || "");
      Object.assign(test, { outcome: "not_loaded", detail: describe(said ? said[0] : error) });
    } else if (error) {
      const cause = error.cause || error;
      Object.assign(test, { outcome: "failed", detail: `${describe(cause)}\n${describe(cause.cause)}` });
    }
    record(test);
  }
  record({ end: "node" });
}

module.exports = Object.assign(MochaReporter, { nodeTestReporter });

if (report && !process.env.GUARDRAIL_REPORTING && process.argv[1] && fs.existsSync(process.argv[1])) {
  // node:test runs each file in a process of its own.
  const isLeftOut = files.length && !files.includes(relative(path.resolve(process.argv[1])));
  if (process.env.NODE_TEST_CONTEXT && isLeftOut) process.exit(0);
  if (process.env.NODE_TEST_CONTEXT) process.env.GUARDRAIL_REPORTING = "1";
  else join();
}
