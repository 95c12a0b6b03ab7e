"""This process's device, and tensors on it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

RANK, WORLD = int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))  # torchrun sets these
NO_CUDA = "mps" if torch.backends.mps.is_available() and WORLD == 1 else "cpu"
DEVICE = torch.device(f"cuda:{os.getenv('LOCAL_RANK', 0)}" if torch.cuda.is_available() else NO_CUDA)


def tensor(values: Any) -> Tensor:
    return torch.tensor(values, device="cpu").to(DEVICE, non_blocking=DEVICE.type == "cuda")  # no wait for a GPU


def pad(rows: Sequence[Sequence], filler: int = 0) -> Tensor:
    width = max(map(len, rows))
    return tensor([[*row, *[filler] * (width - len(row))] for row in rows])


def autocast(args: Any) -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=args.dtype == "bfloat16")


@contextmanager
def inference(args: Any) -> Iterator[None]:
    with torch.no_grad(), autocast(args), torch.compiler.set_stance("force_eager"):  # only training is compiled
        yield


def trained_dtype(args: Any) -> torch.dtype:
    return torch.bfloat16 if args.dtype == "bfloat16-pure" else torch.float32


def trainable(model: nn.Module) -> dict[str, Any]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def layers(model: nn.Module) -> nn.ModuleList:
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]  # the largest is its layers
    return max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=nn.ModuleList())
