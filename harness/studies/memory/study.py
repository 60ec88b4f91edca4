"""`rollprobe memory-study`: a pool, four conditions, and probes across and within them."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from agents.errors import InfrastructureError, UserError
from agents.trace import Position
from harness.common.arguments import Progress, silent
from harness.common.records import write_json
from harness.engine.loaded_model import LoadedModel
from harness.runs.datasets import load_dataset
from harness.runs.resuming import resumed
from harness.runs.settings import RunSettings
from harness.runs.store import Run
from harness.studies.memory.pool import CORRECT, GATE_POSITIONS, admitted, memories_of, risks_of, split
from harness.studies.memory.results import ConditionResult, MemoryStudy, Probed, correctness
from harness.studies.memory.retrieval import embed
from harness.studies.probes import save_probe
from harness.studies.run_task import run_task
from harness.studies.settings import MemoryStudySettings
from probing import ProbeSettings, Refusal, Report, analyse
from probing.outputs import Destination, json_with
from tasks.hotpotqa.memory import Memory, MemoryQA, MemorySettings, RemindedQuestion
from tasks.hotpotqa.questions import Question
from tasks.hotpotqa.task import HotpotQA, HotpotSettings
from tasks.rows import read_rows

RESULT_FILE = "study.json"
THINKS = "has_think_v1"
RETRIEVED = 3
RUNS = 5


def run_memory_study(out: str | Path, settings: MemoryStudySettings, progress: Progress = silent) -> MemoryStudy:
    """Write a run for the pool and for each condition, the probes and study.json into `out`. The same call resumes."""
    out = Path(out)
    result = Destination(out, "a memory study", {RESULT_FILE: json_with("pool_questions", "conditions")}, UserError)
    if not result.earlier() and not (out / "prompts" / "pool.json").exists() and any(out.glob("[!.]*")):
        raise UserError(f"{out} exists and is not a memory study; choose a new or empty folder")
    settings = resumed(settings, out / "pool")
    questions = HotpotQA(HotpotSettings(data=settings.data)).instances()
    pool, test = split(questions, settings.pool_size, settings.test_size, settings.seed)
    vectors = embed(settings.retriever, [question.question for question in pool + test])
    embedded = {question.id: vector for question, vector in zip(pool + test, vectors, strict=True)}

    shared = settings.model_dump(include=set(RunSettings.model_fields) - {"data"})
    single_turn = RunSettings(**shared, max_turns=1, positions=GATE_POSITIONS)
    load, runs = cache(lambda: LoadedModel.load(settings)), dict[str, Run]()

    def ask(name: str, asked: Sequence[Question], memories: Sequence[Memory]) -> Run:
        rows = [_reminded(question, name, memories, embedded) for question in asked]
        task = MemoryQA(MemorySettings(data=str(_prompts_file(out, name, rows)), examples=settings.examples))
        before, total = len(runs) and len(pool) + (len(runs) - 1) * len(test), len(pool) + (RUNS - 1) * len(test)
        summary = run_task(task, out / name, single_turn, lambda done, _: progress(before + done, total), load)
        if summary.errors:
            raise InfrastructureError(f"the study stopped at an incomplete run.\n{summary}")
        return runs.setdefault(name, Run(out / name))

    pool_run = ask("pool", pool, [])
    if not (memories := memories_of(pool_run, pool)):
        raise UserError(
            f"no reply in {pool_run.path} gave an answer, so there are no memories and the conditions would be the "
            "same. Try a higher --max-new-tokens, or --constrain for a small model, in another --out."
        )
    layers = pool_run.manifest.layers
    # Fixed before any label is seen: of the default five, the depth of the paper's capability probe.
    risks = risks_of(pool_run, layers[len(layers) * 2 // 3], settings.seed)
    pools = admitted(memories, risks, settings.seed)
    conditions = {name: ask(name, test, own) for name, own in pools.items()}

    right = correctness(pool_run)
    labels = [THINKS, CORRECT] if pool_run.manifest.can_think else [CORRECT]
    probes = {label: _probed(conditions, label, settings.seed, out / "probes" / label) for label in labels}
    across = probes[labels[0]].across
    study = MemoryStudy(
        model=settings.model,
        data=settings.data,
        pool_questions=len(pool),
        memories=len(memories),
        test_questions=len(test),
        risks=risks,
        conditions={
            name: ConditionResult.of(run, conditions["none"], [right[memory.id] for memory in pools[name]])
            for name, run in conditions.items()
        },
        label=labels[0],
        probes=probes,
        verdict=across.verdict if isinstance(across, Report) else "too_few",
    )
    with result.replacing() as stage:
        write_json(stage / RESULT_FILE, study.model_dump(mode="json"), indent=2)
    return study


def _reminded(
    question: Question, group: str, memories: Sequence[Memory], embedded: dict[str, np.ndarray]
) -> RemindedQuestion:
    """The id stays the question's in every condition, which keeps its four prompts in one fold."""
    nearest = sorted(memories, key=lambda memory: -float(embedded[memory.id] @ embedded[question.id]))[:RETRIEVED]
    fields = question.model_dump(include={"id", "question", "answer", "answer_aliases"})
    return RemindedQuestion(**fields, group=group, memories=tuple(nearest))


def _prompts_file(out: Path, name: str, rows: list[RemindedQuestion]) -> Path:
    """A stored run reads this file again, so it is never replaced by other prompts."""
    path, run = out / "prompts" / f"{name}.json", Run(out / name)
    if run.has_traces and path.exists() and read_rows(path, RemindedQuestion) != rows:
        raise UserError(f"{out} holds a study with other questions or memories; choose another --out")
    with Destination.of_file(path, "a study's prompts", _holds_prompts, UserError).replacing() as stage:
        write_json(stage / path.name, [row.model_dump() for row in rows], indent=2)
    return path


def _holds_prompts(file: Path) -> bool:
    return all("memories" in row.model_fields_set for row in read_rows(file, RemindedQuestion))


def _probed(conditions: dict[str, Run], label: str, seed: int, folder: Path) -> Probed:
    settings = ProbeSettings(label=label, positions=(Position.LAST_PROMPT.value,), seed=seed)

    def attempt(paths: list[Path]) -> Report | str:
        try:
            return analyse(load_dataset(paths), settings)
        except Refusal as refusal:
            return str(refusal)

    paths = [run.path for run in conditions.values()]
    if isinstance(across := attempt(paths), Report):
        dataset = load_dataset(paths)
        save_probe(dataset, across, paths, folder)
    return Probed(across=across, within={name: attempt([run.path]) for name, run in conditions.items()})
