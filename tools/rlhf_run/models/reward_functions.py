"""--reward_fn."""

import asyncio
import inspect
import math
import os
import signal
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from itertools import chain
from statistics import mean
from threading import Timer
from types import SimpleNamespace
from typing import Any

from ..data.prompts import Prompt
from ..data.rows import load_function
from ..data.tokenizer import Text, Tokenizer, text_of
from ..messages import Stopped, explained, require
from ..run.steps import Run
from ..values import jsonable


class RewardFunction:
    """--reward_fn, with what it asks for, and one event loop for the whole run."""

    def __init__(self, spec: str) -> None:
        self.name, self.function = f"--reward_fn {spec}", load_function(spec)
        self.signature = inspect.signature(self.function, follow_wrapped=False)
        is_decorated = all(x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in self.signature.parameters.values())
        parameters = inspect.signature(self.function, follow_wrapped=is_decorated).parameters.values()
        self.wanted = {"**" if x.kind == x.VAR_KEYWORD else x.name for x in parameters}
        self.columns: set[str] = set()  # those of the data
        self.loop, self.thread = asyncio.Runner(), None
        with suppress(RuntimeError):
            asyncio.get_running_loop()  # a notebook has one, so ours needs a thread
            self.thread = ThreadPoolExecutor(1)
        if hasattr(os, "fork"):  # the function may start processes, and SIGTERM must end those at once
            os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))

    def score(self, run: Run, rows: list[Prompt], texts: list[Text], samples: list[dict]) -> dict[str, list]:
        """A list for the total, for each named part and for all that was logged. NaN stands for None."""
        count, extras, metrics = len(texts), defaultdict[str, list](list), defaultdict[str, list](list)
        tools = {
            "trainer_state": SimpleNamespace(global_step=run.state["step"], max_steps=run.total_steps),
            "log_extra": lambda column, values: extras[column].extend(jsonable(x) for x in values),
            "log_metric": lambda name, value: metrics[name].append(float(value)),
        }
        result = self.call(run, self.keywords(run.models.tokenizer, rows, texts, samples, tools))

        parts = {f"reward_fn/{name}": x for name, x in result.items()} if isinstance(result, Mapping) else {"": result}
        rule = f"{self.name} must return {count} numbers within ±1e15 or None, or a dict of such lists"
        with explained(f"{rule}, not {result!s:.200}", TypeError):
            require(not any(isinstance(scores, Mapping | set | str) for scores in parts.values()), "that is no list")
            parts = {name: [None if x is None else float(x) for x in scores] for name, scores in parts.items()}
            given = [[x for x in own if x is not None] for own in zip(*parts.values(), strict=True)]
            require(len(given) == count, f"it has {len(given)}")
            require(all(abs(x) <= 1e15 for x in chain(*given)), "one is NaN, or its square would overflow")
        require(any(given) or run.args.reward_model_path, f"{self.name} gave None for all {count} responses")
        extras |= {name: [mean(values)] * count for name, values in metrics.items()}
        for name, values in extras.items():
            require(len(values) == count, f"{self.name} gave log_extra {len(values)} values of {name}, not {count}")
        columns: dict[str, list] = {"reward_fn_score": [sum(own) if own else math.nan for own in given]}
        columns |= {name: x for name, x in parts.items() if name}
        return columns | {f"extra/{name}": x for name, x in extras.items()}

    def keywords(self, tokenizer: Tokenizer, rows: list, texts: list, samples: list, tools: dict) -> dict:
        """Those that the function takes. Each cell is a fresh copy."""
        ids = [x.ids[x.start :] for x in texts]
        turns = [deepcopy(row.prompt) if isinstance(row.prompt, list) else None for row in rows]
        trls = {"completions": None, "completion_ids": ids, "messages": turns, **tools}
        own = {"prompts": [x["prompt"] for x in samples], "responses": [x["response"] for x in samples]}
        columns = self.columns - own.keys()
        if "responses" not in self.wanted:  # it is written for TRL, and must get the samples
            columns -= trls.keys() - {"messages"}
        offered = columns | own.keys()
        if "responses" not in self.wanted or self.wanted & (trls.keys() - columns):
            offered |= trls.keys()
        taken = offered if "**" in self.wanted else offered & self.wanted
        if "completions" in taken:  # decoded alone and without special tokens, as TRL does
            decoded = [text_of(tokenizer, x, skip_special_tokens=True) for x in ids]
            trls["completions"] = [[{"role": "assistant", "content": y}] if x else y for x, y in zip(turns, decoded)]
        cells = {name: [deepcopy(row.columns.get(name)) for row in rows] for name in columns & taken}
        keywords = {name: x for name, x in sorted((trls | own | cells).items()) if name in taken}
        with explained(f"{self.name} may ask for {sorted(offered | trls.keys())}", TypeError):
            self.signature.bind(**keywords)
        return keywords

    def call(self, run: Run, keywords: dict) -> Any:
        """A signal may kill the processes that the function has started, so no score is trusted after one."""

        def abandon() -> None:
            Timer(2, insist).start()
            raise Stopped

        def insist() -> None:  # the function's clean-up may hang, as a broken pool's does
            if run.on_signal:
                os.kill(os.getpid(), signal.SIGTERM)

        try:
            run.on_signal = abandon
            result = None if run.is_stopping else self.function(**keywords)
            if inspect.iscoroutine(result):
                result = self.thread.submit(self.loop.run, result).result() if self.thread else self.loop.run(result)
        finally:
            run.on_signal = None
            if run.is_stopping:
                raise Stopped
        return result
