"""What release 0.1.0 (commit f30de89) wrote, and the model that it wrote it with. Never make the archive again."""

import shutil
from pathlib import Path
from zlib import crc32

import numpy as np
import torch

from tests.tiny import tiny_model, tiny_tokenizer

ARCHIVE = Path(__file__).parent / "fixtures" / "0.1.0.tar.xz"
WRITTEN_IN = "/tmp/study"


def save_released_model(folder):
    """The weights come from numpy's frozen generator, so no version of torch or transformers changes them."""
    tokenizer = tiny_tokenizer()
    model = tiny_model("qwen3_5_text", len(tokenizer))
    for name, weight in model.named_parameters():
        values = 0.1 * np.random.RandomState(crc32(name.encode())).standard_normal(weight.shape)
        weight.copy_(torch.from_numpy(values - 3 * name.endswith("A_log")))
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


def unpack(folder):
    shutil.unpack_archive(ARCHIVE, folder, filter="data")
    return folder


def relocate(folder, model):
    """Put the model where the commands name it, and make the recorded paths true here."""
    (folder / "model").symlink_to(model)
    for file in [*folder.rglob("manifest.json"), *folder.rglob("probe.json")]:
        file.write_text(file.read_text().replace(f"{WRITTEN_IN}/model", str(model)).replace(WRITTEN_IN, str(folder)))
