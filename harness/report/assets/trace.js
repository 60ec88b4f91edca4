// One trace of the browser.

function labelBadge(name, value, isMain) {
  if (typeof value === "number") return badge(`${name} ${+value.toPrecision(3)}`);
  return badge(`${value ? "✓" : "✗"} ${name}`, isMain ? (value ? "good" : "bad") : "");
}

function outcomeBadge(main, value) {
  return main && ((value ?? null) === null ? badge(`${main} unknown`) : labelBadge(main, value, true));
}

function tokenPiece({ text, at, positions }) {
  if (!positions.length) return text;
  const mark = el("mark", "", text.replaceAll("\n", "↵").replace(/^ +$/, (spaces) => "␣".repeat(spaces.length)));
  mark.title = `token ${at}`;
  return [el("span", "captured", mark, el("span", "position", `${positions.join(" + ")} ${at}`)), text.endsWith("\n") && "\n"];
}

function actionBlocks({ name, arguments: values, result }) {
  const failed = result?.ok === false;
  return [
    block("call", name, values.map(([key, value]) => el("div", "argument", soft(key), el("pre", "", value)))),
    result && textBlock(failed ? "failed" : "", failed ? "result: failed" : "result", result.output || "(empty)"),
  ];
}

function turnCards(turns, scores = [], guard = {}) {
  return turns.map((turn, place) => {
    const skipped = place ? turn.number - turns[place - 1].number - 1 : 0;
    const score = scores[turn.number];
    return [
      skipped && note(`${counted(skipped, "turn")} left out. rollprobe show prints the whole trace.`),
      el("div", "card turn",
        el("header", "", el("h2", "", `Turn ${turn.number}`),
          score && badge(`probe ${score[0].toFixed(2)} at token ${score[1]}`, "score"),
          guard[turn.number] && badge(`guard: ${guard[turn.number]}`),
          turn.truncated && badge("cut off", "caution"),
          turn.hurried && badge("closed early by --constrain", "caution")),
        textBlock("reasoning", "reasoning", turn.reasoning),
        textBlock("", "reply", turn.content),
        turn.actions.map(actionBlocks),
        textBlock("failed", "error", turn.error),
        textBlock("", "feedback", turn.feedback),
        turn.tokens.length && block("tokens", "captured tokens", el("pre", "", turn.tokens.map(tokenPiece)))),
    ];
  });
}

function scoreSource({ name, label, layer, position, pooling, up_to_turn: horizon }) {
  const tokens = `${position} tokens${horizon === null ? "" : ` up to turn ${horizon}`}`;
  const which = { mean: "their mean", max: "their maximum", first: "the first" }[pooling] ?? "the latest";
  return `the held-out probability of ${label} by ${name}, which reads layer ${layer} at the ${tokens} and takes ${which}`;
}

function scoreCard(probe, scores, trained) {
  const column = (score, turn) => {
    const bar = el("div", "");
    bar.style.height = `${100 * (score?.[0] ?? 0)}%`;
    return el("div", "", el("b", "", score?.[0].toFixed(2) ?? "–"), el("div", "track", bar), `turn ${turn}`, score && soft(`token ${score[1]}`));
  };
  const title = el("h2", "", `Probability of ${probe.label}, by ${probe.name}`);
  if (!scores.length) {
    return trained && el("div", "card", title, note("No held-out score: the probe was trained on this instance. It takes the training run, and for an arm its parent, to give one."));
  }
  return el("div", "card", title,
    soft(`After each turn: ${scoreSource(probe)}.`),
    trained && soft("The probe was trained on this instance, so one fitted without it gave these scores. The instance still helped to choose the site."),
    el("div", "spark", scores.map(column)),
    ["mean", "last"].includes(probe.pooling) && scores.length > 1 && soft("It was fitted on one sample a trace, so only the final value is calibrated."));
}

function relativesCard(row, relatives, main) {
  const line = (name, outcome, stop, turns) => el("div", "badges relative", el("b", "", name),
    outcomeBadge(main, outcome), badge(counted(turns, "turn")), badge(`stop: ${stop}`));
  const parent = relatives.find(({ name }) => name === "parent");
  return el("div", "card relatives",
    relatives.map(({ name, address, outcome, stop, turns }) => line(address ? link(address, `Its ${name}`) : `Its ${name}`, outcome, stop, turns)),
    line("This arm", row.labels[main], row.stop, row.turns),
    !parent?.address && soft(`Its parent, ${row.parent}, is ${parent ? "not among this report's traces" : "not at hand. Add its run to the report"}.`));
}

function comparisonCard({ name, at, turn, sides, shared, next }, arm) {
  if (at === null) return el("div", "card comparison", el("h2", "", `The same tokens as its ${name}, as far as both go`));
  const side = ({ turns }, which) => el("div", "side",
    el("div", "", badge(which ? arm : name, which ? "caution" : ""),
      next && block("tokens", "where they part", el("pre", "", shared, el("span", "fork", next[which])))),
    turnCards(turns));
  return el("div", "card comparison",
    el("h2", "", `Departs from its ${name} at token ${at}, in turn ${turn}`), el("div", "sides", sides.map(side)));
}

function submitted([name, text]) {
  const tone = (line) => ({ "+": "added", "-": "removed" })[line[0]] ?? "";
  const lines = name === "patch" ? text.split(/(?<=\n)/).map((line) => el("span", tone(line), line)) : text;
  return block("", name, el("pre", "", text ? lines : "(empty)"));
}

function gradingCard({ grading, failure, submission }, outcome) {
  const unexplained = !grading && outcome === false;
  if (!grading && !failure && !unexplained && !submission.length) return null;
  const title = failure ? "Grading met an error" : grading ? `Grading: ${spaced(grading.reason)}` : "Submission";
  return el("div", "card grading", el("h2", "", title),
    failure && [
      textBlock("failed", "an infrastructure error, which is no outcome", failure.message),
      folded("", "Traceback", el("pre", "", failure.traceback)),
      soft(`rollprobe grade --only-missing tries again.${(outcome ?? null) === null ? "" : " The labels are from an earlier grading."}`),
    ],
    textBlock("expected", "expected answer", grading?.expected),
    textBlock("failed", "failing tests", grading?.failing),
    grading?.log && Object.assign(folded("", "The grader's log", el("pre", "", grading.log)), { open: outcome !== true && !grading.failing }),
    submission.map(submitted),
    unexplained && soft("The run holds no reason for this grade, and no expected answer. If its task gives them, rollprobe grade stores them."));
}

function traceCards({ main, probes }, row, detail, probeIndex) {
  const scores = detail.scores[probeIndex] ?? [];
  const turns = turnCards(detail.turns, scores, detail.guard);
  const compared = detail.comparisons.some(({ at }) => at !== null);
  const others = Object.entries(row.labels).filter(([name]) => name !== main);
  return [
    el("div", "card", soft(row.id), el("div", "asked", detail.question),
      el("div", "badges", outcomeBadge(main, row.labels[main]), row.arm && badge(row.arm, "caution"), badge(`stop: ${row.stop}`),
        detail.degenerate && badge(`broken: ${detail.degenerate}`, "caution"),
        row.group && badge(`group: ${row.group}`), others.map(([name, value]) => labelBadge(name, value)))),
    row.arm && relativesCard(row, detail.relatives, main),
    gradingCard(detail, row.labels[main]),
    probes[probeIndex] && scoreCard(probes[probeIndex], scores, row.trained[probeIndex]),
    detail.comparisons.map((comparison) => comparisonCard(comparison, row.arm)),
    folded("card", "Opening messages", detail.opening.map(([role, text]) => textBlock("", role, text))),
    compared ? folded("card", "The arm from its first turn", el("div", "whole", turns)) : turns,
  ];
}
