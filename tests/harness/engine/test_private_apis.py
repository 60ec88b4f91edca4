"""Each private name of torch or transformers that the engine uses, so that a new version fails here and says which."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from harness.engine.kernels import onednn
from harness.engine.loading import cpu_has_bfloat16
from harness.engine.unused import noting_unused
from tests.harness.engine.checkpoints import rewrite
from tests.tiny import tiny_model

CPU_INFO = Path("/proc/cpuinfo")


@pytest.mark.skipif(not CPU_INFO.exists(), reason="reads Linux's list of the processor's instructions")
def test_torch_knows_the_processors_instructions():
    flags = set(CPU_INFO.read_text().split())
    assert cpu_has_bfloat16() == ("avx512_bf16" in flags)
    assert onednn.runs(torch.float32) == ("avx2" in flags)
    assert onednn.runs(torch.bfloat16) or not cpu_has_bfloat16()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("layout", [onednn.packed, lambda weight: weight])
def test_onednn_multiplies_as_torch_does(dtype, tolerance, layout):
    if not onednn.runs(dtype):
        pytest.skip("oneDNN does not run this dtype here")
    values = torch.randn(54, 48, generator=torch.Generator().manual_seed(0)).to(dtype)
    inputs, weight, bias = values[:5], values[5:53], values[53]
    expected = torch.nn.functional.linear(inputs.float(), weight.float(), bias.float())
    torch.testing.assert_close(onednn.linear(layout(weight), bias, inputs).float(), expected, atol=tolerance, rtol=0.01)


def test_unused_tensors_are_seen_before_transformers_filters_its_report(tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path)
    rewrite(tmp_path, lambda stored: stored | {"transformer.h.0.attn.bias_scale": torch.ones(1)})
    with noting_unused() as unused:
        _, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert unused == {"transformer.h.0.attn.bias_scale"} and not report["unexpected_keys"]
