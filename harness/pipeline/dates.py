"""Version 0.1.0 let a chat template read the clock and recorded no date, so only such a run's tokens tell its date."""

from datetime import date

from agents.codec import ChatCodec
from agents.errors import UserError
from agents.settings import ChatSettings
from agents.vocabulary import shared_length
from harness.pipeline.work import WorkerPool
from harness.runs.store import Run

UNLIKE_DATES = (date(1999, 1, 1), date(2022, 12, 22))
"""However a template writes them, they differ from the first character."""


def check_one_date(run: Run, settings: ChatSettings, workers: WorkerPool) -> None:
    """Refuse to add prompts to such a run unless they give the date of one that it holds."""
    if not run.has_traces or run.manifest.forks or "date" not in run.manifest.unwritten():
        return
    codec = workers.codec
    others = (ChatCodec.of(codec.tokenizer, settings.model_copy(update={"date": day})) for day in UNLIKE_DATES)
    for line, *unlike in zip(*(each.template.prompt.splitlines() for each in (codec, *others)), strict=False):
        if len(set(unlike)) == 1 or not (lead := line[: shared_length(*unlike)]):
            continue
        found: set[str] = set()
        for stored in filter(None, map(run.intact_trace, run.ids())):
            lines = codec.decode(stored.trace.token_ids).splitlines()
            found.update([each for each in lines if each.startswith(lead)][:1])
        if found and line not in found:
            raise UserError(
                f"{run.path} records no date: its prompts say {max(found)!r:.100}, and new ones would say "
                f"{line!r:.100}. Give the run's date as --date YYYY-MM-DD"
            )
