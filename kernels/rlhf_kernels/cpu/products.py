"""Matrix products from the quicker of torch's two CPU libraries.

torch.mm calls MKL, which is tuned for Intel. On AMD processors since Zen 4, oneDNN, which torch also ships, is up to
twice as fast in the same fp32. On Zen 3 it is slower. Everywhere else, and with RLHF_ONEDNN=0, all of this is plain
torch. RLHF_ONEDNN=1 forces oneDNN.
"""

import os
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

SMALL = 2**16  # with fewer weights than this, setting oneDNN up costs more than it saves
TILE = 1024  # oneDNN has no `out=`, so a large result is made in tiles that stay in the cache


@cache
def use_onednn() -> bool:
    info = Path("/proc/cpuinfo")
    features = set(info.read_text().split()) if torch.backends.mkl.is_available() and info.exists() else set()
    is_quicker = {"AuthenticAMD", "gfni"} <= features  # Zen 4 was AMD's first with the GFNI instructions
    wanted = os.environ.get("RLHF_ONEDNN", "1" if is_quicker else "0") == "1"
    if wanted:  # two caches keep a plan for each of 1,024 shapes, and with batches of any length they grow by gigabytes
        os.environ.setdefault("LRU_CACHE_CAPACITY", "32")
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
    return wanted and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def suits_onednn(a: Tensor, b: Tensor) -> bool:
    plain = a.is_cpu and a.dtype == b.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_large = a.numel() > 0 and max(a.numel(), b.numel()) >= SMALL
    return plain and is_large and not torch.compiler.is_compiling() and use_onednn()


def onednn_product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    a = a[None].contiguous()[0]  # torch transposes a 2-D tensor on one thread, and a 3-D one on all
    dense = b if b.is_contiguous() or b.T.is_contiguous() else b.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a, dense.T, bias, "none", [], "")


def product(out: Tensor, a: Tensor, b: Tensor, add: bool = False) -> None:
    """out = a @ b, or out += a @ b, for an fp32 `out`. Autocast leaves calls with `out=` alone."""
    if not suits_onednn(a, b):
        widen: dict[str, Any] = {} if a.dtype == torch.float32 else {"out_dtype": torch.float32}
        torch.addmm(out, a, b, beta=int(add), out=out, **widen)
        return
    for out_rows, a_rows in zip(out.split(TILE), a.split(TILE)):
        for tile, b_columns in zip(out_rows.split(TILE, 1), b.split(TILE, 1)):
            (tile.add_ if add else tile.copy_)(onednn_product(a_rows, b_columns))


class Affine(torch.autograd.Function):
    """x @ weight + bias, for x (N, I) and weight (I, O)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return onednn_product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        multiply: Any = torch.mm if torch.is_grad_enabled() else onednn_product  # `create_graph` needs torch's own
        grad_weight = None
        if for_weight:  # in the weight's own memory order, which saves autograd a copy
            grad_weight = multiply(x.T, grad) if weight.is_contiguous() else multiply(grad.T, x).T
        return multiply(grad, weight.T) if for_x else None, grad_weight, grad.sum(0) if for_bias else None


def linear_forward(layer: Any, x: Tensor) -> Tensor:
    if not suits_onednn(x, layer.weight):
        return type(layer).forward(layer, x)
    weight = layer.weight.T if isinstance(layer, nn.Linear) else layer.weight
    return Affine.apply(x.reshape(-1, x.shape[-1]), weight, layer.bias).view(*x.shape[:-1], -1)


def speed_up_linear_layers(model: nn.Module) -> None:
    """Send a model's linear layers (GPT-2 calls them Conv1D) through oneDNN where that is the quicker library."""
    for layer in model.modules():
        linear = type(layer) is nn.Linear or type(layer).__name__ == "Conv1D"
        if use_onednn() and linear and layer.get_parameter("weight").numel() >= SMALL:
            layer.forward = partial(linear_forward, layer)
