"""Finds the tensors of a checkpoint that the loaded model does not use, and says which of them may be left."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import PreTrainedModel

from harness.common.patching import replaced
from harness.engine.anatomy import blocks_of

OTHER_MODALITIES = (
    r"^(model\.)?(visual|vqmodel|talker|token2wav|code2wav|multi_modal_projector"
    r"|(vision|audio)_(tower|model|encoder|tokenizer)|embed_(vision|audio))\."
)
DRAFT_HEADS = r"^(model\.)?(language_model\.)?mtp[._]"
OLD_BUFFERS = r"(\.inv_freq|(^|\.)position_ids|\.(attn|attention)\.(bias|masked_bias|causal_mask))$"
SAFE = re.compile("|".join([OTHER_MODALITIES, DRAFT_HEADS, OLD_BUFFERS]))


@contextmanager
def noting_unused() -> Iterator[set[str]]:
    """Collects them while a model loads. transformers' report leaves out those that match loose patterns of its own."""
    found: set[str] = set()
    name = "_adjust_missing_and_unexpected_keys"
    adjust = getattr(PreTrainedModel, name)

    def note(model: Any, report: Any) -> None:
        before = set(report.unexpected_keys)
        adjust(model, report)
        found.update(key for key in before if not _is_safe(key, model, key not in report.unexpected_keys))

    with replaced(PreTrainedModel, name, note):
        yield found


def _is_safe(key: str, model: Any, family_ignores: bool) -> bool:
    if SAFE.search(key):
        return True
    if not family_ignores or not (match := re.search(r"\blayers\.(\d+)\.(.*)", key)):
        return False
    # A draft head stored as one more block, or the keys and values of a block that takes them from another.
    return int(match[1]) >= len(blocks_of(model)) or bool(re.match(r"self_attn\.[kv]_(proj|norm)\.", match[2]))
