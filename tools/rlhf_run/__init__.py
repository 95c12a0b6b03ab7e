"""The runner: a script's own method, with LoRA, on several devices, from any ordinary file, and resumable."""

from .messages import InputError
from .script import load

__all__ = ["InputError", "load"]
