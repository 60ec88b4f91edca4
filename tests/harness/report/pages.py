"""A real browser on a report's file, and runs made without a model."""

import shutil
from contextlib import contextmanager

import numpy as np
from playwright.sync_api import sync_playwright

from agents.trace import Action, Call, Mark, ToolResult, Trace, Turn
from harness.runs.activations import Activations
from harness.runs.manifest import Manifest, RecordedReplaySettings, RecordedResampleSettings
from harness.runs.plan import arm_ids, trace_id
from harness.runs.store import Run
from harness.runs.stored import Replayed, StoredLabels, StoredTrace

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@contextmanager
def opened(browser, file, width=1300, address="", **options):
    """Fails on leaving if the page logged anything, raised, opened a dialog or asked for anything but itself."""
    page, problems = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda problem: problems.append(problem))
    page.on("request", lambda request: request.url.startswith(file.as_uri()) or problems.append(request.url))
    page.goto(file.as_uri() + address)
    yield page
    page.close()
    assert not problems, problems


def go(page, address):
    """Returns once the page's own listener, which was added first, has drawn it."""
    script = """hash => new Promise(done => {
        const before = location.hash;
        addEventListener("hashchange", () => done());
        location.hash = hash;
        if (location.hash === before) done();  // No event will come.
    })"""
    page.evaluate(script, address)


def click(page, selector):
    """Follows a link, and returns once its page is drawn."""
    go(page, page.locator(selector).locator("visible=true").first.get_attribute("href"))


def invented_run(path, count, turns=2, text="plain", label="solved"):
    """Trace n is solved if n is even, and is in group n % 3. `text` is in every place that holds text."""
    run, ids = Run(path), [trace_id(f"n{n}", 0) for n in range(count)]
    made = {"settings": {"model": "absent"}, "revision": None, "can_think": True, "environment": {}}
    run.write_manifest(Manifest(task="invented", plan=dict.fromkeys(ids, ""), layers=(0,), width=4, **made))
    action = Action(call=Call(name=text[:200], arguments={text[:200]: text}), result=ToolResult(output=text))
    replies = [Turn(start=t + 1, end=t + 2, reasoning=text, content=text, actions=(action,)) for t in range(turns)]
    marks = [Mark(position="pre_tool", turn=t, token_index=t, action=0) for t in range(turns)]
    activations = Activations(np.arange(turns), {0: np.ones((turns, 4), np.float32)})
    for n, id in enumerate(ids):
        trace = Trace(
            messages=[{"role": "user", "content": f"Question {n}? {text}"}],
            token_ids=range(turns + 1),
            turns=replies,
            marks=marks,
            stop_reason="turn_limit" if n % 4 == 3 else "finished",
        )
        group, submission = f"{n % 3} {text[:200]}", {"patch": f"-old\n+{text}\n"}
        stored = StoredTrace(id=id, instance_id=f"n{n}", group=group, trace=trace, submission=submission)
        run.add(stored, activations, StoredLabels(task={label: n % 2 == 0}), durable=False)
    return path


def invented_forks(source, path, arms, **settings):
    """A replay, or given a `turn` a resampling. `arms` are (trace number, name, alpha, turn, solved).

    An arm whose outcome is not its parent's ends on another token.
    """
    source, run, made = Run(source), Run(path), {}
    for number, name, alpha, turn, solved in arms:
        parent = source.trace(source.ids()[number])
        follows, tokens = solved == (number % 2 == 0), parent.trace.token_ids
        unknown = dict.fromkeys(("reading", "choice", "degenerate")) | {"edits": (), "mismatches": ()}
        place = {"parent_id": parent.id, "fork": parent.trace.marks[turn], "depth": "episode"}
        replayed = Replayed(arm=name, alpha=alpha, follows_parent=follows, **place, **unknown)
        [id] = arm_ids(parent.id, tokens, [(name, alpha)])
        trace = parent.trace.model_copy(update={"token_ids": tokens if follows else (*tokens[:-1], 99)})
        made[id] = parent.model_copy(update={"id": id, "trace": trace, "replay": replayed}), solved
    settings |= {"run": str(source.path), "skipped": 0}
    if "turn" in settings:
        kind = {"resample": RecordedResampleSettings(**settings)}
    else:
        kind = {"replay": RecordedReplaySettings(layer=(0,), position="pre_tool", vectors="", **settings)}
    run.write_manifest(source.manifest.model_copy(update=kind | {"plan": dict.fromkeys(made, "")}))
    for stored, solved in made.values():
        run.add(stored, source.activations(stored.replay.parent_id), StoredLabels(task={"solved": solved}), False)
    return path
