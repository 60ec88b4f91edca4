"""An all-layer erasure scan with random controls, against one hooked, batched forward pass for each condition."""

from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer
from transformers import AutoTokenizer

from harness.cli.common import JsonFlag
from harness.engine import Erase
from harness.engine.anatomy import blocks_of
from harness.engine.costs import seconds
from harness.engine.scan import Scanner
from harness.engine.start_token import start_ids, text_ids
from harness.engine.token_pairs import TokenPair
from probing.claims.estimates import Estimation
from scripts.benchmarks.machine import SMOLLM, RandomWeights, bench_model, hardware
from scripts.benchmarks.results import show
from tasks.pairs import GENERATORS, read_pairs

TOLERANCE = {"float32": 0.005, "float16": 0.1, "bfloat16": 0.5}
"""On any one condition's mean absolute difference of margins."""


class HookedPasses:
    """The stock model on batches of sentences of similar length, with a forward hook that erases."""

    def __init__(self, model: Any, pairs: list[TokenPair], batch_size: int) -> None:
        texts = [text for pair in pairs for text in (pair.good, pair.bad)]
        order = sorted(range(len(texts)), key=lambda number: len(texts[number]))
        self.model, self.places, self.batches = model, np.argsort(order), []
        for start in range(0, len(order), batch_size):
            rows = [torch.tensor(texts[number]) for number in order[start : start + batch_size]]
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100).to(model.device)
            # Padding on the right needs no attention mask, and the last token need not be read.
            self.batches.append((ids[:, :-1].clamp(min=0), ids[:, 1:]))

    @torch.inference_mode()
    def margins(self, erase: Erase) -> np.ndarray:
        direction, center = (torch.tensor(x).float().to(self.model.device) for x in (erase.direction, erase.center))
        unit = direction / direction.norm()

        def hook(_block: Any, _inputs: Any, output: torch.Tensor) -> None:
            later = output[:, 1:].float()
            output[:, 1:] = later - ((later - center) @ unit)[..., None] * unit

        losses = []
        with blocks_of(self.model)[erase.layer].register_forward_hook(hook):
            for ids, targets in self.batches:
                logits = self.model(ids, use_cache=False).logits.float().flatten(0, 1)
                loss = torch.nn.functional.cross_entropy(logits, targets.flatten(), reduction="none")
                losses.append(loss.view(targets.shape).sum(1))
        good, bad = torch.cat(losses).cpu().numpy()[self.places].reshape(-1, 2).T
        return bad - good


def scan(
    model: str = SMOLLM,
    dtype: str = "float32",
    pairs: Annotated[int, typer.Option(min=8)] = 48,
    data: Annotated[Path | None, typer.Option(help="A file of pairs. Default: generated agreement.")] = None,
    controls: Annotated[int, typer.Option(min=0)] = 10,
    every: Annotated[int, typer.Option(min=1, help="Time the baseline, whose passes cost alike, on every Nth.")] = 7,
    batch_size: Annotated[int | None, typer.Option(min=1, help="The baseline's. Default: 32; on a GPU, 1024.")] = None,
    random_weights: RandomWeights = False,
    as_json: JsonFlag = False,
) -> None:
    """Time the erasure scan of every layer, with one estimated direction and random controls at each."""
    weights = bench_model(model, dtype, random_weights)
    bank = list(islice(read_pairs(data) if data else GENERATORS["agreement"](0), pairs))
    words: dict[str, int] = {}
    tokenizer = None if random_weights else AutoTokenizer.from_pretrained(model)

    def encode(text: str) -> tuple[int, ...]:
        if tokenizer is None:
            return tuple(words.setdefault(word, len(words)) for word in ("", *text.split()))
        return (*start_ids(tokenizer), *text_ids(tokenizer, text))

    tokens = [TokenPair(encode(str(pair.good)), encode(str(pair.bad))) for pair in bank]

    layers, rng, erasers = range(len(blocks_of(weights))), np.random.default_rng(0), []
    states = Scanner(weights).residuals(tokens, layers)
    estimation = Estimation(states.values_LRD, states.rows, [pair.group for pair in bank], 0)
    for layer in layers:
        found = estimation.direction(layer, "A")
        directions = [found.vector, *rng.standard_normal((controls, len(found.vector)))]
        erasers += [Erase(layer, direction, found.center, start=1) for direction in directions]

    hooked = HookedPasses(weights, tokens, batch_size or (1024 if weights.device.type == "cuda" else 32))
    hooked.margins(erasers[0])
    ours, theirs = [], []
    scan_seconds = seconds(lambda: ours.extend(Scanner(weights).margins(tokens, [[e] for e in erasers]).margins_CP))
    hooked_seconds = seconds(lambda: theirs.extend(map(hooked.margins, erasers[::every]))) * len(erasers) / len(theirs)
    difference = float(np.abs(np.array(ours[::every]) - theirs).mean(1).max())
    if not difference <= TOLERANCE[dtype]:
        raise RuntimeError(f"the scan and the hooked passes differ by {difference:.3g} on a condition's margins")
    report = {
        "hardware": hardware(),
        "workload": {"model": model, "dtype": dtype, "pairs": len(bank), "conditions": len(erasers)},
        "seconds": {"rollprobe": scan_seconds, "hooked_passes": hooked_seconds},
        "hooked_conditions_timed": len(theirs),
        "speedup": hooked_seconds / scan_seconds,
        "largest_margin_difference": difference,
    }
    show(report, as_json)
