"""Small functions of plain values: digests, JSON and seeds."""

import hashlib
import math
import random
from array import array
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch


def digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def jsonable(value: Any) -> Any:
    """Any value as strict JSON, in which NaN is null, and a set has the same order in every process."""
    if isinstance(value, array):  # a row's tokens
        return value.tolist()
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): jsonable(x) for key, x in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [*map(jsonable, value if isinstance(value, Sequence) else sorted(value, key=str))]
    if isinstance(value, bytes) or (isinstance(value, float) and not math.isfinite(value)):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)


def as_number(value: Any) -> Any:
    value = value.item() if math.prod(getattr(value, "shape", [0])) == 1 else value
    return value if isinstance(value, float) else jsonable(value)


def seed_globals(*key: Any) -> None:
    """The scripts do not use the global generators, but hooks and edits that do then resume exactly."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(int(digest(key)[:8], 16))


@lru_cache(maxsize=1)
def shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch + 1]).permutation(size)


def common_length(a: Sequence, b: Sequence) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))
