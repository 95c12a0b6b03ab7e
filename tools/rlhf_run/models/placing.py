"""Put a model on its device or devices."""

from functools import partial
from typing import Any

import torch
from torch import distributed
from torch.distributed import fsdp

from rlhf_kernels import tune_for_cpu

from ..devices import DEVICE, WORLD, layers
from ..flags import Args


def place(root: Any, args: Args) -> Any:
    """Move a module to the device, with the layers of its models checkpointed, compiled or sharded as the flags ask."""
    stack = [layer for model in root.children() for layer in layers(model)]
    for layer in stack:
        if args.gradient_checkpointing:  # transformers' own switch needs training mode, which turns dropout on
            layer.forward = partial(torch.utils.checkpoint.checkpoint, layer.forward, use_reentrant=False)
        if args.compile:
            layer.compile(dynamic=True)
    tune_for_cpu(root if args.fsdp else root.to(DEVICE), is_compiled=args.compile, is_sharded=args.fsdp)
    if args.fsdp:  # FSDP casts to bf16 itself, since autocast would keep a cast copy of every whole layer
        casts = fsdp.MixedPrecisionPolicy(*((torch.bfloat16, torch.float32) if args.dtype == "bfloat16" else ()))
        mesh = distributed.init_device_mesh(DEVICE.type, (WORLD,))
        for module in [*stack, root]:
            fsdp.fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=casts)
    return root
