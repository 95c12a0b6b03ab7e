"""Working together with the other processes that torchrun has started."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor, distributed

from ..devices import DEVICE, RANK, WORLD
from ..messages import InputError, Stopped


def over_processes(operation: Any, x: Tensor) -> Tensor:
    if WORLD > 1:
        distributed.all_reduce(x, operation)
    return x


sum_over_processes = partial(over_processes, distributed.ReduceOp.SUM)
max_over_processes = partial(over_processes, distributed.ReduceOp.MAX)


def sum_in_buckets(tensors: list[Tensor], size: int = 2**25) -> None:
    """Sum each in place. Every exchange has a fixed cost, so about `size` numbers travel together."""
    ends = accumulate(x.numel() for x in tensors)
    for _, group in groupby(zip(ends, tensors), key=lambda pair: pair[0] // size):
        bucket = [x for _, x in group]
        sums = sum_over_processes(torch.cat([x.flatten() for x in bucket]))
        for x, total in zip(bucket, sums.split([x.numel() for x in bucket])):
            x.copy_(total.view_as(x))


def on_main(work: Callable, *inputs: Any) -> Any:
    """Do the work in the first process, and hand its result to all. If it fails, the first process alone says why."""
    results: list = [InputError()]
    try:
        results = [work(*inputs) if RANK == 0 else None]
    except Stopped:
        results = [Stopped()]
        raise
    finally:
        if WORLD > 1:
            distributed.broadcast_object_list(results)
    if isinstance(results[0], BaseException):
        raise results[0]
    return results[0]


@contextmanager
def in_all_processes() -> Iterator[None]:
    """What fails here fails in every process, so even a sharded run can save its last whole step."""
    try:
        yield
    except Exception as error:
        vars(error)["is_in_all_processes"] = True
        raise


def on_host(tensors: dict[str, Any]) -> dict[str, Tensor]:
    """Every process helps to gather sharded tensors, one at a time, and the first keeps them."""
    wholes = ((name, x.full_tensor() if hasattr(x, "full_tensor") else x) for name, x in tensors.items())
    return {name: x.detach().cpu().contiguous() for name, x in wholes if RANK == 0}


def like(weight: Any, x: Tensor) -> Tensor:
    """A whole tensor on the device, and sharded if the weight is."""
    x = x.to(DEVICE, copy=True)
    if x.ndim and hasattr(weight, "device_mesh") and not hasattr(x, "device_mesh"):
        return distributed.tensor.distribute_tensor(x, weight.device_mesh, weight.placements)
    return x
