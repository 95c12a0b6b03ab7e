"""Errors, and what the user is told."""

import math
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from .devices import RANK


class InputError(Exception):
    """Bad input. It drops the row that is being encoded, or else ends the run, and `cli` prints it as one line."""


class Stopped(SystemExit):
    """A signal has ended the run. It is no error, so a sweep's `except Exception` does not go on to the next run."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise InputError(printable(reason))


def require_positive(args: Any, flags: str, or_zero: bool = False) -> None:
    """For each of these flags that is a number."""
    for flag in flags.split():
        if isinstance(x := getattr(args, flag), int | float):
            require(0 < x < math.inf or (or_zero and x == 0), f"--{flag} cannot be {x}")


@contextmanager
def explained(context: str, *also: type[BaseException]) -> Iterator[None]:
    """Turn a library's complaint into one line. What looks like a bug keeps its traceback, unless it is in `also`."""
    try:
        yield
    except BaseException as error:
        is_bug = isinstance(error, NameError | AttributeError | TypeError | LookupError)
        if (is_bug or not isinstance(error, Exception)) and not isinstance(error, also):
            raise
        raise InputError(printable(f"{context}: {' '.join(str(error).split()):.400}")) from error


def printable(text: str) -> str:
    """Control characters in the data must not act on the terminal, so they are escaped."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def say(message: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        if RANK == 0:
            print(printable(message).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError:  # a closed pipe must not end the run
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def progress(items: Iterable, name: str) -> Iterable:
    """On a terminal, work that takes more than a few seconds shows a bar."""
    return tqdm(items, name, leave=False, delay=3, disable=True if RANK else None)
