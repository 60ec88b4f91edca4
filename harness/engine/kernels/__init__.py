"""The operations that differ by device. Everything else in the engine is the same on a CPU and a GPU."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, Protocol, TypeVar

from torch import Tensor

from harness.engine.anatomy import block_devices
from harness.engine.attention import Scoring
from harness.engine.batch import Batch

Function = TypeVar("Function", bound=Callable[..., Any])


class Kernels(Protocol):
    name: str
    graphs: bool
    """Whether a decoding step can be recorded as a CUDA graph."""

    def attention(
        self, query_THD: Tensor, keys_PHDS: Tensor, values_PHSD: Tensor, batch: Batch, scoring: Scoring
    ) -> Tensor:
        """Causal attention [tokens, heads, size] of each token over its own sequence's pages."""

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, states: Tensor, batch: Batch
    ) -> Tensor:
        """The gated delta rule's output [tokens, heads, size]. It advances each span's slot of `states` in place."""

    def fuse(self, function: Function) -> Function:
        """The same function of tensors, in fewer kernels where that pays."""

    def tune(self, model: Any) -> None:
        """Speed up the modules that treat each token alone."""


def kernels_for(model: Any) -> list[Kernels]:
    """The kernels that suit the model's device, fastest first."""
    from harness.engine.kernels.portable import PortableKernels

    if all(device.type == "cuda" for device in block_devices(model)) and find_spec("triton"):
        from harness.engine.kernels.cuda import CudaKernels

        fastest = CudaKernels(model)
        # A layer that waits for the host, as some quantised ones do, cannot be recorded.
        return [fastest, *([CudaKernels(model, graphs=False)] if fastest.graphs else []), PortableKernels()]
    return [PortableKernels()]
