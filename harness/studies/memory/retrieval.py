"""Sentence embeddings through plain transformers."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from agents.errors import UserError

MAX_TOKENS = 256
"""As all-MiniLM-L6-v2 is published."""
_BATCH = 64


@torch.inference_mode()
def embed(name: str, texts: Sequence[str]) -> np.ndarray:
    """Unit vectors `[texts, width]`: the mean of the last layer over each text's tokens. Runs on the CPU."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModel.from_pretrained(name, dtype=torch.float32, use_safetensors=True, use_kernels=False).eval()
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load the retriever {name!r}: {error}") from error
    sums = []
    for start in range(0, len(texts), _BATCH):
        part = list(texts[start : start + _BATCH])
        batch = tokenizer(part, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
        sums.append((model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(sums), dim=1).numpy()
