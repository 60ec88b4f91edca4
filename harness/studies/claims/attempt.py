"""`rollprobe claim test`: one attempt at a registered claim, from the gate to the card."""

from importlib.metadata import version
from pathlib import Path

from harness.common.arguments import Progress, silent
from harness.common.concurrency import on_interrupt
from harness.common.secrets import redacted
from harness.engine.fingerprints import weights_environment
from harness.engine.loaded_model import check_same_model, pinned_adapter, tokenizer_hash
from harness.engine.settings import ModelSpec
from harness.runs.store import Run
from harness.studies.claims.banks import ClaimFile
from harness.studies.claims.experiments import Experiments
from harness.studies.claims.registry import store
from harness.studies.claims.results import ClaimResult, Provenance
from harness.studies.claims.scoring import PairModel
from harness.studies.settings import ClaimSettings
from probing.claims import admission
from probing.claims.criteria import check, judge, survived
from probing.claims.ledger import Finished, Ledger, Started, Subject
from probing.claims.margin_rule import EVERY_TOKEN
from probing.claims.spec import Claim


def attempt_claim(
    path: str | Path, ledger: str | Path, settings: ClaimSettings | None = None, progress: Progress = silent
) -> ClaimResult:
    """Run a claim's experiments and judge them. The attempt is in the ledger before anything is measured."""
    settings = settings or ClaimSettings()
    file, book = ClaimFile.read(path, settings.trust_remote_code), Ledger(ledger)
    claim, registration = file.claim, admission.check_registered(book, file.claim, file.hash)
    chosen = _model_spec(file, settings)
    model = PairModel.load(chosen)
    environment = _environment(model)
    for run in (Run(file.folder / bank.run) for bank in (claim.bank, claim.estimation) if bank.run):
        check_same_model(run.path, run.manifest.environment, chosen.model, {"tokenizer": environment["tokenizer"]})
    experiments = Experiments(file, model, progress)
    name = f"{chosen.model} with {pinned_adapter(chosen)}" if chosen.adapter else chosen.model
    weights = {key: environment[key] for key in ("weights", "all_weights", "dtype")}
    subject = Subject(model=name, margin_rule=EVERY_TOKEN, **weights)

    with admission.admitted(book, claim, subject, [key for pair in file.bank for key in pair.keys]) as line:
        provenance = Provenance(
            claim_hash=registration.hash,
            registered=registration.time,
            ledger_line=line,
            earlier_attempts=sum(isinstance(event, Started) for event in book.events()[: line - 1]),
            model=name,
            revision=model.revision,
            environment=environment,
            margin_rule=subject.margin_rule,
            start_token=None if claim.bank.run else model.start_token,
        )
        return _attempt(book, claim, experiments, subject, provenance)


def _attempt(
    book: Ledger, claim: Claim, experiments: Experiments, subject: Subject, provenance: Provenance
) -> ClaimResult:
    line = provenance.ledger_line
    try:
        with on_interrupt():
            evidence = experiments.run()
            checks = judge(claim, evidence)
    except BaseException as error:
        stopped, detail = isinstance(error, KeyboardInterrupt), redacted(str(error))[:300]
        book.append(Finished(started=line, outcome="interrupted" if stopped else "error", detail=detail))
        raise

    with book.locked() as events:
        layers = claim.claimed_layers(evidence.block_count)
        if claim.builds_on:
            lack = admission.lacking_support(events, claim, subject, layers)
            checks.append(check("level", f"{claim.builds_on} {lack or 'agrees at level 2'}", lack is None, ">=", 1))
        failed = dict.fromkeys(each.criterion for each in checks if not each.passed)
        cards = [name for event in events if isinstance(event, Finished) for name in event.files]
        atlas = f"atlas/{claim.name}/"
        result = ClaimResult(
            passed=not failed,
            level=None if failed else claim.level,
            card=None if failed else f"{atlas}v{1 + sum(name.startswith(atlas) for name in cards)}.json",
            claim=claim,
            checks=checks,
            evidence=evidence,
            provenance=provenance,
        )
        files = store(book, f"results/{line:04}-{claim.name}.json", result)
        book.append(
            Finished(
                started=line,
                outcome="failed" if failed else "passed",
                detail=result.card or ", ".join(failed),
                survived=survived(checks),
                layers=layers,
                files=files | (store(book, result.card, result) if result.card else {}),
            )
        )
    return result


def _model_spec(file: ClaimFile, settings: ClaimSettings) -> ModelSpec:
    """The claim's own model and precision, unless the settings name others."""
    claim, beside = file.claim, file.folder / file.claim.model
    own = {"model": str(beside.resolve()) if beside.is_dir() else claim.model, "revision": claim.revision}
    stated = ({} if settings.model else own) | {"dtype": claim.dtype}
    return ModelSpec(**stated | settings.model_dump(exclude_none=True))


def _environment(model: PairModel) -> dict[str, str]:
    libraries = {library: version(library) for library in ("rollprobe", "torch", "transformers", "numpy")}
    return weights_environment(model.scanner.model) | {"tokenizer": tokenizer_hash(model.codec)} | libraries
