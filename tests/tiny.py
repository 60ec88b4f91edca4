"""Tiny random models of the real classes, for tests that need no download of weights."""

from importlib.util import find_spec
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASE_FILES = Path(__file__).parent / "fixtures" / "files"
SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"

DENSE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 32768,
}
HYBRID = DENSE | {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"] * 2}
GRANITE = {
    "layer_types": ["full_attention"] * 4,
    "num_local_experts": 0,
    "shared_intermediate_size": 96,
    "position_embedding_type": "rope",
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.26,
    "logits_scaling": 4.0,
}
FAMILIES = {
    "llama": DENSE,
    "mistral": DENSE | {"sliding_window": 24},
    "qwen2": DENSE,
    "qwen3": DENSE,
    "qwen3_moe": DENSE | EXPERTS,
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | EXPERTS | {"shared_expert_intermediate_size": 32},
    "gemma3_text": DENSE | WINDOWS,
    "granitemoehybrid": DENSE | GRANITE,
    "smollm3": DENSE,
    "gemma2": DENSE
    | WINDOWS
    | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gpt_oss": DENSE | WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_next": HYBRID | EXPERTS | {"shared_expert_intermediate_size": 32},
    "gpt2": {"n_embd": 64, "n_layer": 4, "n_head": 4, "n_positions": 2048},
}


def tiny_config(family, vocab_size=256, **changes):
    ids = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    # Weights larger than the usual 0.02 make attention sharp, so that a wrong key or position shows.
    return AutoConfig.for_model(
        family, vocab_size=vocab_size, initializer_range=0.1, **FAMILIES[family] | ids | changes
    )


def tiny_model(family, vocab_size=256, seed=0, **changes):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(tiny_config(family, vocab_size, **changes), dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            # The stock initial decay forgets within a few tokens, which would hide a lost recurrent state.
            parameter.data.uniform_(-6, -1)
        if name.endswith("sinks"):
            parameter.data.normal_(2, 2)
    return model.eval().requires_grad_(False)


def tiny_wrapper(family):
    """A multimodal Qwen3.5, as Qwen3.6-27B is."""
    torch.manual_seed(0)
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model(family, text_config=tiny_config(f"{family}_text").to_dict(), vision_config=vision)
    return AutoModelForImageTextToText.from_config(config).eval()


def published_template(name):
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def tiny_tokenizer(template=None):
    """SmolLM2's tokenizer; given a published Qwen template, with that and Qwen's one-token markers."""
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    if template:
        markers = ["think", "tool_call", "tool_response"]
        tokenizer.add_tokens([tag for marker in markers for tag in (f"<{marker}>", f"</{marker}>")])
        tokenizer.chat_template = published_template(template)
    return tokenizer


def save_tiny_model(folder, family="qwen3_5_text", template="qwen3_6", seed=0):
    """Write a model and tokenizer that `--model` can load."""
    tokenizer = tiny_tokenizer(template)
    tokenizer.save_pretrained(folder)
    tiny_model(family, len(tokenizer), seed).save_pretrained(folder)
    return str(folder)
