// The browser's list. The address holds its whole state: a control only changes the address.

const PAGE_ROWS = 200;
const BY_VALUE = ["grading", "stop", "group", "arm"];
const CONTROLS = ["run", "search", "label", ...BY_VALUE, "change", "probe", "order"];
const CHANGES = {
  departed: ["departed", (row) => row.departed],
  same: ["did not depart", (row) => !row.departed],
  outcome: ["outcome changed", (row) => row.flipped],
};
const runs = JSON.parse($("runs").textContent);
const view = { run: null, selection: null, matches: [], listed: 0, open: null };
const searchable = new Map();

const chosen = () => Object.fromEntries(CONTROLS.map((id) => [id, $(id).value]));
const detailOf = (index) => JSON.parse($(`t${runs.indexOf(view.run)}-${index}`).textContent);
const probeIndex = () => $("probe").selectedIndex;
const scoreOf = (row) => row.scores[probeIndex()] ?? null;

function errorOf(row) {
  const truth = row.truths[probeIndex()] ?? null;
  return truth === null || scoreOf(row) === null ? null : Math.abs(truth - scoreOf(row));
}

const ORDERS = {
  "": ["as planned", () => 0],
  turns: ["most turns", (row) => -row.turns],
  high: ["highest score", (row) => -(scoreOf(row) ?? -1)],
  low: ["lowest score", (row) => scoreOf(row) ?? 2],
  mistakes: ["most confident mistakes", (row) => -(errorOf(row) ?? -1)],
};

function offer(id, options, fewest = 2) {
  $(id).replaceChildren(...options.map(([value, text = value]) => new Option(text, value)));
  $(id).parentElement.hidden = options.length < fewest;
}

function chooseRun(run) {
  const { rows, probes } = (view.run = run);
  const any = ["", "any"];
  const titles = (table) => Object.entries(table).map(([value, [text]]) => [value, text]);
  searchable.clear();
  for (const key of BY_VALUE) {
    const values = new Set(rows.map((row) => row[key]));
    offer(key, [any, ...[...values].filter(Boolean).map((value) => [value])], values.size > 1 ? 2 : 3);
  }
  const flags = rows.flatMap((row) => Object.keys(row.labels).filter((name) => typeof row.labels[name] === "boolean"));
  const names = [...new Set(flags)].sort((a, b) => (b === run.main) - (a === run.main));
  offer("label", [any, ...names.flatMap((name) => [true, false, "missing"].map((value) => [`${name}:${value}`, `${name}: ${value}`]))]);
  offer("change", [any, ...(rows[0].arm ? titles(CHANGES) : [])]);
  offer("probe", probes.map(({ name }) => [name]));
  offer("order", titles(ORDERS).slice(0, probes.length ? undefined : 2));
}

function stringsOf(value) {
  if (typeof value === "string") return [value];
  return value && typeof value === "object" ? Object.values(value).flatMap(stringsOf) : [];
}

function textOf(row, index) {
  if (!searchable.has(index)) {
    // Not the opening: its worked examples are the same in every trace.
    const { question, turns, submission, grading, failure } = detailOf(index);
    const own = turns.map((turn) => ({ ...turn, tokens: null }));
    searchable.set(index, stringsOf([row.id, row.instance, question, own, submission, grading, failure]).join("\n").toLowerCase());
  }
  return searchable.get(index);
}

function filter(state) {
  const { rows } = view.run;
  const wanted = state.search.trim().toLowerCase();
  const label = state.label.slice(0, state.label.lastIndexOf(":"));
  const fits = (row, index) =>
    BY_VALUE.every((key) => !state[key] || row[key] === state[key]) &&
    (!state.label || `${label}:${row.labels[label] ?? "missing"}` === state.label) &&
    (!state.change || CHANGES[state.change][1](row)) &&
    (!wanted || textOf(row, index).includes(wanted));
  const rank = ORDERS[state.order][1];
  view.matches = [...rows.keys()].filter((i) => fits(rows[i], i)).sort((a, b) => rank(rows[a]) - rank(rows[b]));
  view.listed = 0;
  $("count").textContent = `${view.matches.length.toLocaleString("en")} of ${counted(rows.length, "trace")}`;
  $("rows").replaceChildren();
  listMore();
}

function describeRun({ rows, notes, probes }) {
  const probe = probes[probeIndex()];
  const unscored = rows.filter((row) => row.trained[probeIndex()] && scoreOf(row) === null).length;
  const warnings = !probe ? [] : [
    probe.verdict !== "signal" && `The probe's verdict is ${spaced(probe.verdict)}: do not rely on its scores.`,
    unscored && `No held-out score for ${counted(unscored, "trace")} that the probe was trained on.`,
    $("order").value === "mistakes" && rows.every((row) => errorOf(row) === null) && `No trace has both a score and one ${probe.label}, so none is a mistake.`,
    ...probe.notes.map((text) => `The probe's training data: ${text}`),
  ];
  fill($("run-notes"), probe && el("p", "source", `A score is ${scoreSource(probe)}.`), [...notes, ...warnings].filter(Boolean).map(note));
}

function listMore() {
  const indices = view.matches.slice(view.listed, (view.listed += PAGE_ROWS));
  const state = chosen();
  $("rows").querySelector("button")?.remove();
  $("rows").append(...indices.map((index) => rowLink(index, state)));
  if (view.listed < view.matches.length) {
    $("rows").appendChild(el("button", "", "Show more")).addEventListener("click", listMore);
  }
}

function rowLink(index, state) {
  const { rows, main, probes } = view.run;
  const row = rows[index];
  const [predicted, truth] = [probes[probeIndex()]?.label, row.truths[probeIndex()] ?? null];
  const item = link(address("traces", { ...state, trace: row.id }), el("div", "question", row.question || row.instance), el("div", "badges",
    outcomeBadge(main, row.labels[main]),
    row.grading === "error" ? badge("grading error", "caution") : row.grading && row.grading !== "passed" && badge(spaced(row.grading)),
    row.arm && badge(row.arm, "caution"),
    row.departed && badge(row.flipped ? "outcome changed" : "departed"),
    badge(counted(row.turns, "turn")),
    truth !== null && predicted !== main && labelBadge(predicted, truth),
    scoreOf(row) !== null && badge(`score ${scoreOf(row).toFixed(2)}`, "score")));
  item.dataset.index = index;
  item.ariaCurrent = index === view.open;
  return item;
}

function openTrace(index) {
  const row = view.run.rows[index];
  view.open = index;
  for (const item of all("a", $("rows"))) item.ariaCurrent = Number(item.dataset.index) === index;
  fill($("trace"), row ? traceCards(view.run, row, detailOf(index), probeIndex()) : el("div", "card", "No trace matches."));
  if ($("trace").getBoundingClientRect().top < 0) $("trace").scrollIntoView();
}

// Gives what the address names and the report lacks. Nothing else is then shown in its place.
function showTraces(asked, orFirstMatch) {
  const run = asked.run ? runs.find(({ name }) => name === asked.run) : runs[0];
  if (!run) return `traces of ${asked.run ?? "any run"}`;
  if (run !== view.run) chooseRun(run);
  const state = { probe: run.probes[0]?.name, ...asked, run: run.name };
  for (const id of CONTROLS) {
    const value = state[id] ?? "";
    if ($(id).value !== value) $(id).value = value;
    if ($(id).value !== value) return `${id} ${value} for the traces of ${run.name}`;
  }
  const selection = address("traces", chosen());
  if (selection !== view.selection) {
    view.selection = selection;
    describeRun(run);
    filter(chosen());
  }
  const index = run.rows.findIndex(({ id }) => id === asked.trace);
  if (asked.trace && index < 0) return `trace ${asked.trace} of ${run.name}`;
  openTrace(index < 0 || (orFirstMatch && !view.matches.includes(index)) ? view.matches[0] : index);
  history.replaceState(null, "", address("traces", { ...chosen(), trace: run.rows[view.open]?.id }));
}

offer("run", runs.map(({ name }) => [name]), 1);
document.querySelector(".filters").addEventListener("input", ({ target }) => {
  if (target.id === "run") return void (location.hash = address("traces", { run: target.value }));
  showTraces({ ...chosen(), trace: target.id === "order" ? "" : view.run.rows[view.open]?.id }, true);
  cueScrolling();
});
