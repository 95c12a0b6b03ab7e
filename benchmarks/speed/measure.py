"""Time training processes in turns, by one outside clock. Linux only."""

import os
import re
import signal
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).parents[2]


class Trainee:
    """A process that writes a line to `folder`/metrics.jsonl after each step, and that is paused between its turns."""

    def __init__(self, command: list[Any], folder: Path, **environment: str) -> None:
        self.command, self.metrics, self.log = command, folder / "metrics.jsonl", folder.with_suffix(".log")
        self.process: subprocess.Popen | None = None
        self.environment = {"HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONPATH": str(ROOT / "kernels")} | environment
        self.done = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()

    def lines(self) -> list[str]:
        with suppress(FileNotFoundError):
            return self.metrics.read_text().split("\n")[:-1]
        return []

    def turn(self, steps: int) -> float:
        """Let it take some steps, and return the seconds that they took."""
        began, target = time.perf_counter(), max(self.done, len(self.lines())) + steps  # a late pause lets it run on
        if self.process is None:
            with self.log.open("w") as log:
                self.process = subprocess.Popen(self.command, stdout=log, stderr=log, env=os.environ | self.environment)
        self.process.send_signal(signal.SIGCONT)
        while len(self.lines()) < target:
            if self.process.poll() is not None:
                sys.exit(f"{self.command[1]} failed:\n{self.log.read_text()[-3000:]}")
            time.sleep(0.02)
        self.process.send_signal(signal.SIGSTOP)
        self.done = target
        return time.perf_counter() - began

    def gigabytes(self, kind: str = "VmHWM") -> float:
        """The peak resident memory so far, or another line of the process's status."""
        assert self.process is not None
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(kind + r":\s*(\d+)", status)[0]) * 1024 / 1e9


def our_side(way: str, script: str, flags: dict, folder: Path, tree: Path = ROOT, **environment: str) -> Trainee:
    """`way` is "script" or "runner". `tree` is this checkout or another, which runs with its own kernels."""
    words = [f"--{name}" if x is True else f"--{name}={x}" for name, x in (flags | {"output_dir": folder}).items()]
    command = [sys.executable, *(["-m", "rlhf_run"] if way == "runner" else []), tree / f"{script}.py", *words]
    return Trainee(command, folder, PYTHONPATH=f"{tree / 'kernels'}:{tree / 'tools'}", **environment)


def spread(values: list[float], unit: str = "") -> str:
    return f"{statistics.median(values):.2f}{unit} ({min(values):.2f} to {max(values):.2f})"
