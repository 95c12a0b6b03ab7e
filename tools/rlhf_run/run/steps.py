"""The run that a script's `train` is given: its steps, and what happens between them and when they end."""

import math
import re
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from threading import current_thread, main_thread
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..devices import DEVICE, RANK, WORLD, tensor, trainable
from ..flags import Args
from ..messages import Stopped, progress, require, say
from ..stored import AFTER_DIVERGING, checkpoint_metadata, how_to_resume
from ..values import as_number, digest, seed_globals
from .batches import tokens_that_fit
from .checkpoints import READING, pack_state, read_checkpoint, unpack_state, write_checkpoint
from .logs import Logs, push
from .processes import on_main, sum_in_buckets, sum_over_processes


class Run:
    """Counts the steps. After each it evaluates, logs and saves, as far as each of these is due."""

    def __init__(self, script: Any, source: bytes, models: Any, args: Args) -> None:
        self.script, self.source, self.models, self.data, self.args = script, source, models, models.data, args
        self.weights = trainable(models.trained)
        self.max_tokens = args.micro_batch_tokens or on_main(tokens_that_fit, models.trained, args)  # in a micro-batch
        self.metrics: dict[str, Any] = {}  # of the current step
        self.sums: dict[str, Any] = {}  # what `record` has gathered in it
        self.examples: list[dict] = []  # for train_samples.jsonl, if the step ends in an evaluation
        self.folder, self.logs, self.at_end = Path(args.output_dir), Logs(args), ExitStack()
        self.has_begun = False  # whether the method has reached its loop
        self.is_updated = False  # whether the weights have moved on from the last whole step
        self.is_filler = False  # whether the current micro-batch only keeps the processes in step
        self.is_stopping = False  # whether a signal has come
        self.on_signal: Callable | None = None  # set while a signal must not wait for the step to end
        models.trained.register_forward_hook(self.silence_filler)

        inputs = {name: x for source in (*models.sources, self.data) for name, x in source.fingerprint.items()}
        stored = checkpoint_metadata(args)
        is_apart = sum_over_processes(tensor(float(stored != on_main(dict, stored))))
        require(not is_apart, f"the processes do not all see the same checkpoint in {self.folder}: share that folder")
        self.is_saved = bool(stored)
        self.is_of_earlier_release = self.is_saved and stored.get("reading") != READING
        state, self.moments = read_checkpoint(self.weights, inputs, stored, self.folder) if stored else ({}, {})
        self.state: dict = {"step": 0, "elapsed": 0.0, "logged": {}} | state | {"inputs": inputs}  # of a whole step
        self.step: int = state.get("step", 0)

    def begin(self, total_steps: int, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self.optimizers = optimizers
        self.owners = {p: x for x in optimizers for group in x.param_groups for p in group["params"] if p.requires_grad}
        is_whole = self.owners.keys() == set(self.weights.values())
        require(is_whole, "run.steps needs every optimiser, and they must train just the weights that require grad")
        while self.moments:
            p, moments = self.moments.popitem()
            self.owners[p].state[p] |= moments
        self.total_steps = min(total_steps, 3) if self.args.sanity_check else total_steps
        self.plan = digest([self.source, self.total_steps])
        is_over = self.is_of_earlier_release and self.step > self.total_steps  # its epochs may be shorter now
        if self.state.pop("finished", None) == self.plan or is_over:  # a `break` still holds
            self.total_steps, self.state["finished"] = self.step, self.plan
        require(self.step <= self.total_steps, f"the checkpoint is already at step {self.step}: make the run longer")
        require(self.total_steps or self.data.held_out, "nothing to train, and no rows to evaluate: see --eval_samples")
        self.has_begun = True

    def steps(self, total_steps: int, *optimizers: torch.optim.Optimizer) -> Iterator[int]:
        """The steps that remain, counted from 1."""
        self.begin(total_steps, optimizers)
        where = f"{WORLD} x {DEVICE.type}, with micro-batches of {self.max_tokens} tokens"
        say(f"At step {self.step}/{self.total_steps} in {self.folder}, on {where}")
        self.logs.open(self.source, self.step, self.at_end)
        self.began = time.perf_counter() - self.state["elapsed"]
        if self.step == 0:
            self.evaluate("initial" if self.total_steps else "eval")
        if self.total_steps == 0:
            return self.log()
        for number in (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
            if current_thread() is main_thread() and signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                self.at_end.callback(signal.signal, number, signal.signal(number, self.stop_soon))
        if self.step:
            self.end_step_again()
        while self.step < self.total_steps:
            self.kept = pack_state(self.state)  # to go back to, if this step is never finished
            if sum_over_processes(tensor(float(self.is_stopping))) > 0:
                raise Stopped
            self.step += 1
            seed_globals(self.args.seed, self.step)
            self.step_began = time.perf_counter()
            yield self.step
            self.end_step()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Save the work however the loop ends: by a `break`, a signal or an error."""
        with self.at_end:
            try:
                yield
                if self.step > self.state["step"]:
                    self.end_early()
            except Stopped:
                self.rescue()
                message = f"Stopped after step {self.step}: {how_to_resume(self.args)}"
                if self.step:
                    self.models.save(folder := self.folder / f"step-{self.step}")
                    message += f". Its model is in {folder}"
                raise Stopped(message if RANK == 0 else None) from None
            except Exception as error:
                is_full = isinstance(error, torch.OutOfMemoryError)
                if is_full and self.is_updated and self.state["step"] and not self.is_saved and not self.args.fsdp:
                    say(f"warning: step {self.step} is saved with only some of its updates, as they cannot be undone")
                    self.state |= {"step": self.step, "logged": {}}
                    self.is_updated = False
                is_together = hasattr(error, "is_in_all_processes")  # only together can the processes gather shards
                if (is_together or not self.args.fsdp) and self.rescue():
                    say(f"Step {self.step} is saved. Once the error below is fixed, {how_to_resume(self.args)}")
                advice = f"{how_to_resume(self.args)}, and add --gradient_checkpointing or lower --micro_batch_tokens"
                require(not is_full, f"out of memory in micro-batches of {self.max_tokens} tokens: {advice}")
                raise

    def end_early(self) -> None:
        """After a `break`, the last step that has made an update is the last of the run."""
        if not self.is_updated:
            self.go_back()
        require(self.step, "the loop ended before its first update, so there is nothing to save")
        say(f"The loop ended early, after step {self.step} of {self.total_steps}")
        self.total_steps, self.state["finished"], self.is_saved = self.step, self.plan, False
        if self.is_updated:
            self.end_step()
        else:
            self.end_step_again()

    def rescue(self) -> bool:
        """Save the last whole step, if there is one and the weights are still its own."""
        if self.is_updated or not self.has_begun:
            return False
        self.go_back()
        if self.step:
            self.save_checkpoint()
        return self.step > 0

    def go_back(self) -> None:
        if self.step > self.state["step"]:
            self.state = unpack_state(*self.kept)
            self.step, self.sums = self.state["step"], {}

    def end_step(self) -> None:
        if self.step > self.state["step"] and "time/sample" in self.metrics:  # the rest of an RL step
            phases = sum(x for name, x in self.metrics.items() if name.startswith("time/"))
            self.metrics["time/optimise"] = time.perf_counter() - self.step_began - phases
        self.state["step"], self.is_updated = self.step, False
        try:
            if self.due(self.args.eval_steps):
                self.write("train_samples.jsonl", self.examples)
                self.evaluate("eval")
        finally:
            self.log()
            self.save()

    def end_step_again(self) -> None:
        """The last whole step may lack its evaluation or its saved model, because that failed or was not due then."""
        logged = self.state["logged"]
        is_due = logged and self.data.held_out and self.due(self.args.eval_steps)
        if is_due and not any(name.startswith("eval/") for name in logged):
            self.logs.cut("metrics.jsonl", self.step - 1)
            self.metrics = logged
            self.end_step()
        else:
            self.save()

    def evaluate(self, prefix: str) -> None:
        if self.data.held_out:
            seed_globals(self.args.seed, "evaluation")
            self.metrics |= self.script.evaluate(self, self.models, self.data.held_out, prefix)
            self.models.show(prefix)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        if self.step > self.state["step"]:  # not in an evaluation
            self.metrics[f"time/{phase}"] = self.metrics.get(f"time/{phase}", 0) + time.perf_counter() - began

    def due(self, every: int) -> bool:
        return self.step == self.total_steps or (every > 0 and self.step % every == 0)

    def stop_soon(self, *_: Any) -> None:
        self.is_stopping = True
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C does not wait for the step to end
        if self.on_signal:
            self.on_signal()

    def each(self, parts: list[tuple[list, int]]) -> Iterator[list]:
        """Go through micro-batches. Nothing that a filler computes reaches the gradient or the log."""
        for part, weight in progress(parts, "Training"):
            self.is_filler = not weight
            try:
                yield part
            finally:
                self.is_filler = False

    def silence_filler(self, _: nn.Module, __: Any, outputs: Any) -> None:
        if self.is_filler and torch.is_grad_enabled():
            for x in [outputs] if isinstance(outputs, Tensor) else outputs:
                if x.requires_grad:
                    x.register_hook(torch.zeros_like)

    def clip_gradients(self, max_norm: float) -> None:
        """Add up the processes' gradients, and clip their norm unless `max_norm` is 0."""
        if not self.is_updated:
            self.models.check_update()
        self.is_updated = True
        for p in self.weights.values():
            p.grad = torch.zeros_like(p) if p.grad is None else p.grad  # the loss may leave a weight unused
            if self.args.fsdp:
                p.grad.mul_(WORLD)  # FSDP has taken the mean
        if WORLD > 1 and not self.args.fsdp:
            sum_in_buckets([p.grad for p in self.weights.values()])
        norm: Any = nn.utils.clip_grad_norm_(self.weights.values(), max_norm or math.inf)
        norm = norm.full_tensor() if self.args.fsdp else norm
        require(norm.isfinite(), f"the gradient is not finite: {AFTER_DIVERGING}")
        self.record({"train/grad_norm": norm}, 1.0)

    def record(self, terms: dict[str, Tensor], share: Tensor | float) -> None:
        """Log each term's mean, weighted by `share`, over all of this step's micro-batches and processes."""
        for name, x in terms.items():
            weights = torch.ones_like(x, dtype=torch.float32) * (0 if self.is_filler else share)
            self.sums[name] = self.sums.get(name, 0) + torch.stack([(x * weights).sum(), weights.sum()]).detach()

    def mean(self, name: str) -> float:
        """A recorded term's mean so far in this step. It is the same in every process."""
        return torch.div(*sum_over_processes(self.sums[name].clone())).item()

    def log(self) -> None:
        elapsed = self.state["elapsed"] = time.perf_counter() - self.began
        metrics = {"elapsed": elapsed, "learning_rate": self.optimizers[0].param_groups[0]["lr"]} | self.metrics
        metrics |= {name: self.mean(name) for name in self.sums}
        metrics = self.state["logged"] = {name: as_number(x) for name, x in metrics.items()}
        self.metrics, self.sums, self.examples, self.is_saved = {}, {}, [], False
        self.logs.write_metrics(self.step, metrics)
        shown = {name: f"{x:.4g}" for name, x in metrics.items() if re.fullmatch(self.script.SHOWN, name)}
        left = tqdm.format_interval(elapsed * (self.total_steps - self.step) / max(1, self.step))
        say(f"step {self.step}/{self.total_steps}, {left} left: {', '.join(map(' '.join, shown.items()))}")
        first = self.state.setdefault("first", shown)
        if self.step == self.total_steps > 0:
            say(f"Finished in {tqdm.format_interval(elapsed)}. At the start -> at the end:")
            for name, x in shown.items():
                say(f"  {name:<28}{first.get(name.replace('eval/', 'initial/'), 'not measured'):>12} -> {x}")

    def write(self, name: str, records: list[dict], show: int = 0) -> None:
        for record in records[:show]:
            say("  " + " | ".join(x[-200:] for x in islice(record.values(), 2)))
        self.logs.write(name, self.step, records)

    def save(self) -> None:
        try:
            if self.args.save_steps and self.due(self.args.save_steps):
                self.save_checkpoint()
        finally:  # a disk that has no room for the checkpoint may have enough for the model
            self.export()

    def export(self) -> None:
        args = self.args
        if args.export_steps and self.step % args.export_steps == 0:
            self.models.save(self.folder / f"step-{self.step}")
        if self.step == self.total_steps:
            self.models.save(self.folder)
            say(f"Saved to {self.folder}")
            if args.push_to_hub and RANK == 0:
                push(args, self.script.SCRIPT)

    def save_checkpoint(self) -> None:
        if not self.is_saved:
            metadata = {"flags": self.logs.flags(), "date": self.models.tokenizer.date}
            write_checkpoint(self.weights, self.owners, self.state, metadata, self.folder)
            self.is_saved = True
