"""Tries every causal language model of the installed transformers, and every multimodal wrapper, at a tiny size.

    python scripts/families.py [FAMILY ...] [--markdown]

Each is saved with random weights, loaded as a user's would be, and either refused or compared with transformers'
own pass. The comparison shares nothing with the engine's self-check. Exits 1 if a family runs wrongly.
"""

import argparse
import asyncio
import copy
import random
import re
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM, PreTrainedConfig
from transformers.models.auto import modeling_auto

from agents.errors import UserError
from harness.engine import Add, Engine, EngineOptions, Skip, load_model, plain_residuals, reference
from harness.engine.anatomy import blocks_of
from harness.engine.scan import Scanner
from harness.engine.token_pairs import TokenPair

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
WRAPPERS = modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
VOCABULARY, BLOCKS, WIDTH = 300, 4, 64
LENGTHS = (reference.CHUNK + 90, 330, 131, 17)
"""The first is past the windows and chunks set below, and takes the audit's recompute through transformers' cache."""
TOLERANCE = 1e-4
"""Of residuals, relative. Log-probabilities and margins get ten times that."""
MOST_WEIGHTS = 250_000_000

SIZES: dict[str, Any] = {
    "vocab_size|vocab_size_per_layer_input|unpadded_vocab_size|src_vocab_size|decoder_vocab_size": VOCABULARY,
    "hidden_size|d_model|n_embd|embed_dim|emb_dim|embedding_size|word_embed_proj_dim|out_hidden_size": WIDTH,
    "(text|audio)_hidden_size|adapter_(in|out)(_dim|put_size)|codebook_dim|moe_hidden_size|ple_embed_dim": WIDTH,
    "num_hidden_layers|n_layers?|num_layers|(en|de)coder_layers|num_(en|de)coder_layers|depth": BLOCKS,
    ".*intermediate_size.*|.*ffn_dim|.*ffn_hidden_size|d_ff|dff|d_inner|n_inner|mlp_dim": 96,
    "(swa_)?num_attention_heads|n_heads?|num_heads|(en|de)coder_attention_heads": 4,
    "(swa_)?num_(global_)?key_value_heads|num_kv_heads": 2,
    "(swa_)?head_dim|kv_channels|d_kv|d_head|linear_(key|value)_head_dim|linear_head_dim": 16,
    "global_head_dim": 32,
    "rotary_dim|qk_rope_head_dim|hidden_size_per_layer_input": 8,
    "qk_nope_head_dim|k?v?q?_lora_rank|o_lora_rank": 16,
    "(swa_)?v_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads|linear_num_heads": 4,
    "num_experts|num_local_experts|n_routed_experts|moe_num_experts|zero_expert_num": 4,
    "num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    "n_group|topk_group|first_k_dense_replace|n_groups|mamba_n_groups": 1,
    "mamba_n_heads|mamba_num_heads|n_mamba_heads": 8,
    "mamba_d_head|mamba_head_dim|mamba_d_state|ssm_state_size|state_size": 16,
    "mamba_d_ssm": 128,
    "mamba_chunk_size|chunk_size": 32,
    "max_position_embeddings|n_positions|max_seq_len|max_target_positions": 2048,
    # Past the self-check's reach, and within this script's.
    "sliding_window|sliding_window_size|attention_chunk_size|index_topk|floor_scale|keep_window_size": 160,
    "attn_logit_softcapping|final_logit_softcapping": 2.0,
    "initializer_range|init_std": 0.1,
}
"""The value for each setting whose name matches, if the family has it and it is a positive number."""
FILLED_IN = "head_dim|num_key_value_heads|n_routed_experts|num_experts_per_tok|n_group|topk_group"
"""These are set where they are None too, because some families cannot be built without."""


def _rotary(*sections: int, **more: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **more}}


ALTERNATING = ["sliding_attention", "full_attention"] * 2
MROPE = "qwen2_vl qwen2_5_vl qwen2_5_omni paddleocr_vl glm_ocr cosmos3_edge ernie4_5_vl_moe hunyuan_vl glm4v"
CHANGES: dict[str, dict[str, Any]] = {f"{family}_text": _rotary(3, 3, 2) for family in MROPE.split()} | {
    "glm4v_moe_text": _rotary(2, 1, 1, partial_rotary_factor=0.5),
    "bailing_hybrid": {"n_group": 1, "num_expert_groups": 1},
    "chameleon": {"vocabulary_map": {"<image>": 299}},
    "cohere_compass_text": {"rope_parameters": {kind: _rotary(3, 3, 2)["rope_parameters"] for kind in ALTERNATING}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gemma4_text": {"num_kv_shared_layers": 2, "layer_types": ALTERNATING, "final_logit_softcapping": 2.0},
    "gemma4_text/experts": {
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "granitemoehybrid/attention-only": {
        "layer_types": ["full_attention"] * 4,
        "position_embedding_type": "rope",
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.26,
        "logits_scaling": 4.0,
    },
    "emu3": {"vocabulary_map": {"<image>": 299, "<|extra_200|>": 298}},
    "hy_v4_vl_text": _rotary(2, 1, 1),
    "kolibri1_1": {"index_num_heads": 1},
    "longcat_flash": {"head_dim": 8},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 160,
        "indexer_compress_ratio": 4,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text/unchunked": {"attention_chunk_size": 4096},
    "minimax_m3_vl_text/sparse": {"layer_types": ["full_attention", "indexed_attention"] * 2, "index_n_heads": 2},
    "ministral3": {
        "rope_parameters": {
            "rope_type": "default",
            "llama_4_scaling_beta": 0.5,
            "original_max_position_embeddings": 160,
        }
    },
    "mamba2": {"num_heads": 8},
    "phi3/longrope": {
        "original_max_position_embeddings": 512,
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8},
    },
    "reformer": {"axial_pos_embds": False},
    "step3p5": {"sliding_window": 160},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
"""What some configurations need besides, by `model_type`. After a slash: a variant that is tried as well."""


class Verdict(NamedTuple):
    kind: str
    """exact, refused, WRONG, or untried if transformers itself cannot build or run the tiny configuration."""
    detail: str


def tiny_settings(config: PreTrainedConfig) -> dict[str, Any]:
    """What makes this default configuration tiny. Settings that it derives from others are left out."""
    settings: dict[str, Any] = {}
    for name, value in vars(config).items():
        size = next((size for names, size in SIZES.items() if re.fullmatch(names, name)), None)
        if isinstance(value, PreTrainedConfig):
            settings[name] = tiny_settings(value) | {"model_type": value.model_type}
        elif size and (value > 0 if type(value) in (int, float) else value is None and re.fullmatch(FILLED_IN, name)):
            settings[name] = size
        elif re.search("_token_(id|index)$", name) and isinstance(value, int) and value >= VOCABULARY:
            settings[name] = VOCABULARY - 1 - len(settings) % 40
        elif isinstance(value, list) and len(value) == getattr(config, "num_hidden_layers", None) > BLOCKS:
            kinds = list(dict.fromkeys(value)) if isinstance(value[0], str) else []
            settings[name] = (kinds * BLOCKS)[:BLOCKS] if kinds else [size] * BLOCKS if size else value[:BLOCKS]
        elif name == "vision_feature_layer":
            settings[name] = [1] * len(value) if isinstance(value, list) else 1
        elif name == "is_decoder":
            settings[name] = True
    if "kv_lora_rank" in settings and "num_key_value_heads" in settings:
        settings["num_key_value_heads"] = 4
        settings.pop("head_dim", None)
    return settings | copy.deepcopy(CHANGES.get(config.model_type, {}))


def tiny_model(name: str) -> Any:
    family = name.partition("/")[0]
    config = AutoConfig.for_model(
        family, **tiny_settings(AutoConfig.for_model(family)) | copy.deepcopy(CHANGES.get(name, {}))
    )
    build = AutoModelForMultimodalLM if family in WRAPPERS else AutoModelForCausalLM
    with torch.device("meta"):
        if (count := build.from_config(copy.deepcopy(config)).num_parameters()) > MOST_WEIGHTS:
            raise ValueError(f"it still has {count:,} weights")
    torch.manual_seed(0)
    model = build.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for part, weight in model.named_parameters():
        if part.endswith("A_log"):
            weight.uniform_(-6, -1)  # The stock decay forgets within a few tokens, which would hide a lost state.
        elif family.startswith("gemma4") and part.endswith("q_norm.weight"):
            weight.fill_(0.25)  # Its scores have no other scale, and at 1 float32 itself is off by 1e-4.
        elif weight.is_floating_point() and not weight.std() > 0:
            weight.add_(0.1 * torch.randn_like(weight))  # A gate that starts at zero would hide its branch.
    return model


def plain_pass(model: Any, tokens: list[int], direction: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Residuals [tokens, blocks, width] and log-probabilities. With a direction, steered as `steering` says."""
    residuals: list[Tensor] = []

    def hook(_block: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        output = output.clone()
        if direction is not None and len(residuals) == 0:
            output[0, 3:] += direction
        if direction is not None and len(residuals) == 1:
            output[0, 5:] = inputs[0][0, 5:]
        residuals.append(output[0].clone())
        return output

    with ExitStack() as hooks:
        for block in blocks_of(model):
            hooks.enter_context(block.register_forward_hook(hook))
        logits = model(torch.tensor([tokens]), use_cache=False).logits[0]
    return torch.stack(residuals, dim=1), logits.log_softmax(-1)


def steering(direction: Tensor) -> list[Any]:
    return [Add(0, direction, float(direction.norm()), start=3), Skip(1, start=5)]


async def through_engine(engine: Engine, tokens: list[int], edits: list[Any]) -> tuple[Tensor, Tensor]:
    """A prompt, then single tokens and a short span, then a fork: residuals, and the scores of all but one token."""
    sequence, scores, count = engine.sequence(edits), [], len(tokens)
    sequence.append(tokens[:1], hold=[0])
    for stop in (count - 12, count - 11, count - 10, count - 9, count - 2, count - 1, count):
        start = len(sequence.tokens)
        scores += await sequence.score(tokens[start:stop], hold=range(start, stop))
        sequence = sequence.fork() if stop == count - 2 else sequence
    await sequence.capture(range(count))
    return torch.stack([sequence.captured[index] for index in range(count)]), torch.tensor(scores)


def errors(stock: Any, loaded: Any, texts: list[list[int]]) -> dict[str, float]:
    """The largest error of each use of the engine, with those of log-probabilities divided by ten."""
    options, layers = EngineOptions(memory_gb=0.1, step_tokens=200), list(range(len(blocks_of(loaded))))
    engine, found = Engine(loaded, layers, options), defaultdict(float)
    direction = torch.randn(engine.width) * plain_pass(stock, texts[-1])[0][:, 0].std() / 2

    def note(name: str, ours: Tensor, theirs: Tensor) -> None:
        error = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1) if ours.ndim > 1 else (ours - theirs).abs() / 10
        found[name] = max(found[name], float(error.nan_to_num(torch.inf).max()))

    async def all_at_once() -> list[tuple[Tensor, Tensor]]:
        edits = [steering(direction) if number == 2 else [] for number in range(len(texts))]
        return await asyncio.gather(*map(through_engine, [engine] * len(texts), texts, edits))

    for number, (residuals, scores) in enumerate(asyncio.run(all_at_once())):
        tokens = texts[number]
        expected, logprobs = plain_pass(stock, tokens, direction if number == 2 else None)
        note("residuals", residuals, expected)
        note("log-probabilities", scores, logprobs[range(len(tokens) - 1), tokens[1:]])
        if number == 0:
            note("recompute", plain_residuals(loaded, tokens, layers, range(len(tokens))), expected)
        if number == 1:
            early = Engine(loaded, [1], options, capture_only=True).sequence()
            early.append(tokens, hold=[len(tokens) - 1])
            asyncio.run(early.capture([len(tokens) - 1]))
            note("capture only", early.captured[len(tokens) - 1], expected[-1, [1]])

    def total(tokens: list[int], steered: Tensor | None) -> Tensor:
        return plain_pass(stock, tokens, steered)[1][range(len(tokens) - 1), tokens[1:]].double().sum()

    good, bad = texts[1][:170], texts[1][:165] + texts[3][:3]
    scan = Scanner(loaded, options).margins([TokenPair(tuple(good), tuple(bad))], [(), steering(direction)])
    margins = [total(good, steered) - total(bad, steered) for steered in (None, direction)]
    note("scan", torch.from_numpy(scan.margins_CP[:, 0]), torch.stack(margins))
    return found


def judge(family: str) -> Verdict:
    rng = random.Random(0)
    texts = [rng.choices(range(VOCABULARY - 50), k=length) for length in LENGTHS]
    with tempfile.TemporaryDirectory() as folder:
        try:
            stock = tiny_model(family)
            stock.save_pretrained(folder)
            if not stock(torch.tensor(texts[-1:]), use_cache=False).logits.isfinite().all():
                raise ValueError("its logits are not finite")
        except Exception as error:
            return Verdict("untried", _one_line(error))
        try:
            found = errors(stock, load_model(folder, "float32", "cpu"), texts)
        except UserError as error:
            return Verdict("refused", str(error).replace(folder, family).split("exactly: ")[-1])
        except Exception as error:
            return Verdict("WRONG", _one_line(error))
    worst = max(found, key=found.__getitem__)
    return Verdict("exact" if found[worst] <= TOLERANCE else "WRONG", f"{found[worst]:.1e} ({worst})")


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def markdown(verdicts: dict[str, Verdict]) -> str:
    """One row for each outcome, with the families that had it."""
    rows = defaultdict(list)
    for family, (kind, detail) in verdicts.items():
        reason = re.sub(r"^block \d+", "a block", re.sub(r" \(.*\)$| in [A-Z]\w+|^cannot load .*?: ", "", detail))
        rows[f"refused: {reason}" if kind == "refused" else kind].append(family)
    ordered = sorted(rows.items(), key=lambda row: (row[0].partition(":")[0], -len(row[1])))
    lines = [f"| {outcome} | {len(families)} | {', '.join(families)} |" for outcome, families in ordered]
    return "\n".join(["| outcome | count | `model_type` |", "|---|---|---|", *lines])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "families",
        nargs="*",
        default=sorted({*CAUSAL, *WRAPPERS, *(name for name in CHANGES if "/" in name)}),
        help="Default: all.",
    )
    parser.add_argument("--markdown", action="store_true", help="End with a table of one row for each outcome.")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    verdicts = {}
    for family in arguments.families:
        verdicts[family] = judge(family)
        print(f"{family:26} {verdicts[family].kind:8} {verdicts[family].detail}", flush=True)
    counts = Counter(kind for kind, _ in verdicts.values())
    print(", ".join(f"{counts[kind]} {kind}" for kind in ("exact", "refused", "untried", "WRONG")))
    if arguments.markdown:
        print(markdown(verdicts))
    return int(counts["WRONG"] > 0)


if __name__ == "__main__":
    sys.exit(main())
