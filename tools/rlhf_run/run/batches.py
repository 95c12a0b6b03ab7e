"""Micro-batches, and how they are shared among the processes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..devices import DEVICE, RANK, WORLD, inference, layers, tensor, trainable
from ..flags import Args
from ..messages import progress
from .processes import sum_over_processes


def micro_batches(lengths: dict[Any, int], budget: int, cost: Callable = int) -> list[tuple[list, int]]:
    """This process's share of the rows, in parts of similar length that fit into the budget.

    A padded row takes `cost(length)` of that. Each part has a weight of 1. But all processes must take equally many
    parts, so one may get a filler of weight 0.
    """
    rows, parts = sorted(lengths, key=lambda row: -lengths[row]), []
    while rows:
        count = max(1, min(budget // cost(lengths[rows[0]]), math.ceil(len(lengths) / WORLD)))
        part = [row for row in rows[:count] if 4 * lengths[row] >= lengths[rows[0]]]  # others would be mostly padding
        parts.append((part, 1))
        del rows[: len(part)]
    fillers = [(part[-1:], 0)] * (-len(parts) % WORLD)
    return (parts + fillers)[RANK::WORLD]


def infer(work: Callable, parts: list[tuple[list, int]], count: int, args: Args) -> list[Tensor]:
    """Run `work` on micro-batches, without gradients. Every process gets its tensors for all `count` rows, in order."""
    results: list[Tensor] = []
    for part, weight in progress(parts, "Running a model"):
        with inference(args):
            outputs = work(part)
        results = results or [x.new_zeros(count, *x.shape[1:]) for x in outputs]
        for result, x in zip(results, outputs):
            result[tensor(part)] += weight * x
    return [sum_over_processes(result) for result in results]


def tokens_that_fit(root: Any, args: Args) -> int:
    """Gradients and Adam's state take 14 bytes a weight, and in bf16 a token takes about 80 a layer and hidden unit."""
    if DEVICE.type != "cuda":
        return 512 if DEVICE.type == "cpu" else 4096  # a CPU gains nothing from more
    to_come = 14 * sum(p.numel() for p in trainable(root).values()) / (WORLD if args.fsdp else 1) + 2**31
    free = 0.85 * torch.cuda.get_device_properties(DEVICE).total_memory - torch.cuda.memory_allocated() - to_come
    units = sum(len(layers(x)) * x.config.get_text_config().hidden_size for x in root.children() if layers(x))
    return int(np.clip(free / units / (160 if args.dtype == "float32" else 80), 512, 16384))
