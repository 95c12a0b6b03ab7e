"""Log-probs of given tokens straight from hidden states, without keeping (tokens, vocabulary) tensors around.

The BLAS computes the logits of one chunk of tokens into a buffer. A row kernel reduces them to log-prob and entropy,
and in backward overwrites them with their own gradient. The last chunk is still in the buffer when backward begins,
so a call that fits one chunk takes three matrix products, as eager code does. Every other chunk takes a fourth.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .backend import use_triton
from .cpu.products import product

CHUNK_LOGITS = 2**28  # 1 GiB of fp32: 5,341 tokens at GPT-2's vocabulary, 1,766 at Qwen's
BLOCK_LOGITS = 2**19  # the torch path works on this many at a time, so that its passes stay in the CPU's cache
ALIGNMENT = {"cuda": 16}  # at an odd vocabulary such as GPT-2's, cuBLAS is several times slower


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    differentiable_entropy: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """log p(targets) and the entropy of p = softmax(output_logits(hidden, weight, bias, softcap) / temperature).

    hidden (N, D), weight (V, D), targets (N,), bias (V,). Both results are fp32 (N,). The log-probs are differentiable
    in hidden, weight and bias; the entropy is a measurement without a gradient, unless `differentiable_entropy`.
    A target outside [0, V) has log-prob NaN: raising an error would make the host wait for the device.
    """
    if hidden.ndim != 2 or hidden.shape[1:] != weight.shape[1:] or targets.shape != hidden.shape[:1]:
        shapes = ", ".join(str(tuple(x.shape)) for x in (hidden, weight, targets))
        raise ValueError(f"hidden, weight and targets must be (N, D), (V, D) and (N,), not {shapes}")
    if temperature <= 0 or (softcap is not None and softcap <= 0):
        raise ValueError("temperature and softcap must be positive")
    kernels: tuple[Any, Any] = (reduce_rows, differentiate_rows)
    if use_triton(backend, hidden):
        from . import logprobs_triton

        kernels = (logprobs_triton.reduce_rows, logprobs_triton.differentiate_rows)
    targets = targets.long().contiguous()
    logprobs, entropy = TokenLogprobs.apply(hidden, weight, bias, targets, temperature, softcap, kernels)
    return logprobs, entropy if differentiable_entropy else entropy.detach()


def output_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None = None, softcap: float | None = None) -> Tensor:
    """The fp32 logits (N, V) that `token_logprobs` sees, for sampling. A bf16 head would round them to 8 bits."""
    return output_head(weight, bias, softcap)(hidden)


def output_head(weight: Tensor, bias: Tensor | None = None, softcap: float | None = None) -> Callable[[Tensor], Tensor]:
    """`output_logits` as a function of the hidden states alone. The weight is cast once, and not at every call."""
    dtype = operand_dtype(weight)
    w = aligned(weight.detach(), dtype)

    @torch.no_grad()
    def head(hidden: Tensor) -> Tensor:
        h = hidden.to(dtype)
        logits = h.new_empty(len(h), len(w), dtype=torch.float32)
        if hidden.is_cpu:  # for a few rows, a CPU's BLAS computes the transpose much faster
            product(transposed := logits.new_empty(logits.T.shape), w, h.T)
            logits = logits.copy_(transposed.T)[:, : len(weight)].add_(0 if bias is None else bias)
        else:
            logits = fill_logits(logits, h, w, bias, len(weight))
        return logits.div_(softcap).tanh_().mul_(softcap) if softcap else logits

    return head


class TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        softcap: float | None,
        kernels: tuple[Any, Any],
    ) -> tuple[Tensor, Tensor]:
        dtype = operand_dtype(weight)
        h, w = hidden.to(dtype), aligned(weight, dtype)
        rows = max(1, min(len(h), CHUNK_LOGITS // len(w)))
        chunks = [slice(max(0, end - rows), end) for end in range(len(h), 0, -rows)]  # a short one comes last
        buffer = h.new_empty(rows, len(w), dtype=torch.float32)
        stats = buffer.new_empty(len(h), 4)  # log-prob, entropy, and two numbers that a kernel keeps for backward
        for chunk in reversed(chunks):
            logits = fill_logits(buffer, h[chunk], w, bias, len(weight))
            kernels[0](logits, targets[chunk], stats[chunk], temperature, softcap)
        ctx.save_for_backward(hidden, weight, bias, targets, stats)
        ctx.buffer, ctx.settings = buffer, (dtype, rows, chunks, temperature, softcap, kernels[1])
        ctx.set_materialize_grads(False)  # an entropy that nothing uses costs nothing in backward
        return stats[:, 0].clone(), stats[:, 1].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # `once_differentiable` would leave a term out of a second derivative in silence
            raise NotImplementedError("token_logprobs has no second derivative. For create_graph=True, use the logits")
        hidden, weight, bias, targets, stats = ctx.saved_tensors
        dtype, rows, chunks, temperature, softcap, differentiate = ctx.settings
        h, w, vocab = hidden.to(dtype), aligned(weight, dtype), len(weight)
        grad = stats.new_zeros(len(stats)) if grad is None else grad.contiguous()
        kept, ctx.buffer = ctx.buffer, None  # overwritten below, so a second backward has to recompute
        buffer = stats.new_empty(rows, len(w)) if kept is None else kept
        grad_buffer = buffer if dtype == torch.float32 else torch.empty_like(buffer, dtype=dtype)
        grad_buffer[:, vocab:].zero_()
        # Gradients add up in fp32. Autograd rounds them once, to the dtype of their input.
        grad_hidden = stats.new_empty(h.shape) if ctx.needs_input_grad[0] else None
        grad_weight = (stats.new_empty if chunks else stats.new_zeros)(w.shape) if ctx.needs_input_grad[1] else None
        grad_bias = stats.new_zeros(vocab) if ctx.needs_input_grad[2] else None
        for i, chunk in enumerate(chunks):
            logits = buffer[:, :vocab] if i == 0 and kept is not None else fill_logits(buffer, h[chunk], w, bias, vocab)
            grad_logits = grad_buffer[: len(logits)]
            rest = (grad_logits[:, :vocab], None if grad_entropy is None else grad_entropy[chunk].contiguous())
            differentiate(logits, targets[chunk], stats[chunk], grad[chunk], temperature, softcap, *rest)
            if grad_hidden is not None:
                product(grad_hidden[chunk], grad_logits, w)
            if grad_weight is not None:
                product(grad_weight, grad_logits.T, h[chunk], add=i > 0)
            if grad_bias is not None:
                grad_bias += grad_logits[:, :vocab].sum(0, dtype=torch.float32)
        if grad_weight is not None and len(w) > vocab:
            grad_weight = grad_weight[:vocab]
        return grad_hidden, grad_weight, grad_bias, None, None, None, None


def operand_dtype(weight: Tensor) -> torch.dtype:
    """Half precision where cuBLAS can multiply it into an fp32 result, and fp32 everywhere else."""
    if not weight.is_cuda or torch.version.hip:
        return torch.float32
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else weight.dtype
    if dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):  # as on a T4 or V100
        return torch.float32
    return dtype if dtype in (torch.bfloat16, torch.float16) else torch.float32


def aligned(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """In `dtype`, and with the vocabulary filled up with zero rows to the device's alignment."""
    missing, weight = -len(weight) % ALIGNMENT.get(weight.device.type, 1), weight.to(dtype)
    return torch.nn.functional.pad(weight, (0, 0, 0, missing)) if missing else weight


def fill_logits(buffer: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None, vocab: int) -> Tensor:
    product(buffer[: len(hidden)], hidden, weight.T)
    logits = buffer[: len(hidden), :vocab]
    return logits if bias is None else logits.add_(bias)


def blocks(logits: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Slices of rows, each with scratch space of its shape. Small blocks pay off on a CPU only."""
    rows = max(8, BLOCK_LOGITS // logits.shape[1]) if logits.is_cpu else 256
    scratch = torch.empty_like(logits[:rows])
    for start in range(0, len(logits), rows):
        yield slice(start, start + rows), scratch[: len(logits) - start]


def tempered(logits: Tensor, temperature: float, softcap: float | None, out: Tensor) -> Tensor:
    if softcap:
        return torch.div(logits, softcap, out=out).tanh_().mul_(softcap / temperature)
    return logits if temperature == 1 else torch.div(logits, temperature, out=out)


def reduce_rows(logits: Tensor, targets: Tensor, stats: Tensor, temperature: float, softcap: float | None) -> None:
    """Write each row's log-prob and entropy into stats[:, 0] and stats[:, 1]."""
    inside = targets.clamp(0, logits.shape[1] - 1)[:, None]
    for rows, scratch in blocks(logits):
        logprobs = torch.log_softmax(tempered(logits[rows], temperature, softcap, scratch), 1, out=scratch)
        stats[rows, :1] = logprobs.gather(1, inside[rows])
        logprobs.clamp_(min=-80)  # exp() is slow where it underflows, and a banned token's 0 * -inf is NaN
        stats[rows, 1] = -logprobs.exp().mul_(logprobs).sum(1)
    stats[:, 0].masked_fill_(inside[:, 0] != targets, torch.nan)


def differentiate_rows(
    logits: Tensor,
    targets: Tensor,
    stats: Tensor,
    grad: Tensor,
    temperature: float,
    softcap: float | None,
    out: Tensor,
    grad_entropy: Tensor | None,
) -> None:
    """Write the logits' gradient to `out`.

    It is (grad * (onehot - p) - grad_entropy * p * (log p + entropy)) / temperature, times the slope of the cap.
    """
    inside = targets.clamp(0, logits.shape[1] - 1)[:, None]
    scale = grad[:, None] / temperature
    at_target = torch.where(inside == targets[:, None], scale, 0)
    for rows, scratch in blocks(logits):
        block = logits[rows]
        slope = 1 - (block / softcap).tanh_().square_() if softcap else None
        probs = torch.softmax(tempered(block, temperature, softcap, scratch), 1, out=scratch)
        torch.mul(probs, -scale[rows], out=block).scatter_add_(1, inside[rows], at_target[rows])
        if grad_entropy is not None:
            block += (torch.special.entr(probs) - probs * stats[rows, 1:2]) * (grad_entropy[rows, None] / temperature)
        out[rows] = block if slope is None else block.mul_(slope)
