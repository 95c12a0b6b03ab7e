"""Time and extra memory of the kernels against plain torch, on a GPU if there is one. It needs only torch and triton.

python benchmarks/speed/kernel_speed.py
"""

import argparse
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[2] / "kernels"))
from rlhf_kernels import masked_gae, token_logprobs

GPU = torch.cuda.is_available()
SIZES = ["512,768,50257", "384,512,50304", "1024,512,50304", "8192,896,151936"]  # A and B, C, D, and Qwen2.5-0.5B


class Cost(NamedTuple):
    seconds: float
    extra_bytes: int


def eager(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return (hidden @ weight.T).float().log_softmax(1).gather(1, targets[:, None]).sum()


def fused(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return token_logprobs(hidden, weight, targets)[0].sum()


def liger(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return -LigerFusedLinearCrossEntropyLoss(reduction="sum")(weight, hidden, targets)


def gae_loop(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """For rows padded on the right."""
    values, advantages = torch.nn.functional.pad(values * mask, (0, 1)), [torch.zeros_like(rewards[:, 0])]
    for t in reversed(range(rewards.shape[1])):
        delta = rewards[:, t] + gamma * values[:, t + 1] - values[:, t]
        advantages.append((delta + gamma * lam * advantages[-1]) * mask[:, t])
    stacked = torch.stack(advantages[:0:-1], 1)
    return stacked, stacked + values[:, :-1]


def peak_bytes(reset: bool) -> int:
    if GPU:
        if reset:
            torch.cuda.reset_peak_memory_stats()
        return torch.cuda.max_memory_allocated()
    if sys.platform != "linux":
        return 0
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def race(title: str, entrants: dict[str, Callable[[], object]], rounds: int) -> None:
    """Interleaved rounds, after one that warms up and compiles."""
    results: dict[str, list[Cost]] = {name: [] for name in entrants}
    for _ in range(rounds + 1):
        for name, work in entrants.items():
            before, began = peak_bytes(reset=True), time.perf_counter()
            work()
            if GPU:
                torch.cuda.synchronize()
            seconds = time.perf_counter() - began
            results[name].append(Cost(seconds, peak_bytes(reset=False) - before))
    for name, (_, *runs) in results.items():
        seconds, extra = statistics.median(x.seconds for x in runs), statistics.median(x.extra_bytes for x in runs)
        print(f"| {title} | {name} | {1000 * seconds:,.2f} | {extra / 1e6:,.0f} |", flush=True)


def race_logprobs(tokens: int, width: int, vocabulary: int, rounds: int) -> None:
    dtype = torch.bfloat16 if GPU else torch.float32
    hidden = torch.randn(tokens, width, dtype=dtype, requires_grad=True)
    weight = (torch.randn(vocabulary, width, dtype=dtype) * 2 / width**0.5).requires_grad_()
    targets = torch.randint(vocabulary, (tokens,))
    ways = {"token_logprobs": fused, "eager": eager, "torch.compile": torch.compile(eager, dynamic=False)}
    ways |= {"Liger": liger} if GPU and find_spec("liger_kernel") else {}

    def both_passes(way: Callable) -> Callable:
        return lambda: torch.autograd.grad(way(hidden, weight, targets), (hidden, weight))

    race(f"{tokens:,} × {width} × {vocabulary:,}", {name: both_passes(way) for name, way in ways.items()}, rounds)


def race_gae(rows: int, steps: int, rounds: int) -> None:
    mask = torch.arange(steps) < torch.randint(1, steps + 1, (rows, 1))
    inputs = (torch.randn(rows, steps), torch.randn(rows, steps), mask, 1.0, 0.95)
    torch.testing.assert_close(masked_gae(*inputs), gae_loop(*inputs), atol=1e-3, rtol=0)
    race(f"{rows} × {steps}", {"masked_gae": lambda: masked_gae(*inputs), "loop": lambda: gae_loop(*inputs)}, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="*", default=SIZES, help="TOKENS,WIDTH,VOCABULARY ...")
    parser.add_argument("--rounds", type=int, default=30 if GPU else 3)
    args = parser.parse_args()
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as in the scripts, for every entrant
    if GPU:
        torch.set_default_device("cuda")
    print(f"{torch.cuda.get_device_name() if GPU else 'CPU'}, torch {torch.__version__}\n")
    print("| Size | Way | ms | Extra MB |\n|---|---|---|---|")
    for size in args.sizes:
        tokens, width, vocabulary = map(int, size.split(","))
        race_logprobs(tokens, width, vocabulary, args.rounds)
    for rows, steps in [(32, 16), (512, 53), (64, 1024)]:
        race_gae(rows, steps, max(30, args.rounds))


if __name__ == "__main__":
    main()
