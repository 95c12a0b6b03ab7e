"""What a run tells of itself: its flags, code, metrics and samples, in its folder, to trackers and on the Hub."""

import json
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path

import huggingface_hub
import yaml

from ..devices import RANK
from ..flags import Args
from ..messages import Stopped, explained, say
from ..stored import write_whole
from ..values import jsonable


class Logs:
    """Only the first process writes."""

    def __init__(self, args: Args) -> None:
        self.args, self.folder = args, Path(args.output_dir)
        self.trackers: list[Callable] = []

    def open(self, source: bytes, step: int, at_end: ExitStack) -> None:
        """Go on after this step. `source` is the script's."""
        if RANK > 0:
            return
        folder = self.folder
        for stale in folder.glob(".tmp??????"):  # what safetensors leaves if it is killed while it writes
            stale.unlink()
        write_whole(folder / "args.yaml", lambda path: path.write_text(self.flags()))
        self.keep_code("script", source, step)
        for flag, value in asdict(self.args).items():  # and the file of each FILE.py:FUNC
            path = Path(str(value).rpartition(":")[0])
            if path.suffix == ".py" and path.is_file():
                self.keep_code(flag, path.read_bytes(), step)
        for path in [folder / "metrics.jsonl", folder / "samples.jsonl", *folder.glob("train_samples.jsonl")]:
            self.cut(path.name, step)
        self.open_trackers(step, at_end)

    def flags(self) -> str:
        return yaml.safe_dump(asdict(self.args) | {"resume": False}, sort_keys=False)

    def keep_code(self, name: str, code: bytes, step: int) -> None:
        copies = sorted([*self.folder.glob(f"{name}.py"), *self.folder.glob(f"{name}_after_*.py")])
        if not step:
            (self.folder / f"{name}.py").write_bytes(code)
        elif not copies or copies[-1].read_bytes() != code:
            (self.folder / f"{name}_after_{step:07}.py").write_bytes(code)
            say(f"warning: after step {step}, the {name} is other code than the folder had a copy of")

    def write(self, name: str, step: int, records: list[dict]) -> None:
        if RANK == 0 and records:
            with explained(f"cannot write {self.folder / name}"), open(self.folder / name, "a") as file:
                file.writelines(json.dumps({"step": step} | jsonable(record)) + "\n" for record in records)

    def write_metrics(self, step: int, metrics: dict) -> None:
        self.write("metrics.jsonl", step, [metrics])
        for track in self.trackers:
            track(metrics, step)

    def cut(self, name: str, step: int) -> None:
        """Keep the whole lines up to this step."""
        if RANK == 0:
            path = self.folder / name
            lines = path.read_bytes().splitlines(True) if step and path.exists() else []
            kept = [x for x in lines if x.endswith(b"\n") and x.strip() and json.loads(x)["step"] <= step]
            write_whole(path, partial(Path.write_bytes, data=b"".join(kept)))

    def open_trackers(self, last_step: int, at_end: ExitStack) -> None:
        args, folder = self.args, self.folder
        with explained("--report_to needs the package, and for wandb `wandb login` or WANDB_MODE=offline"):
            if "tensorboard" in args.report_to:
                from torch.utils.tensorboard import SummaryWriter

                writer = at_end.enter_context(SummaryWriter(folder / "tensorboard", purge_step=last_step + 1))
                self.trackers.append(lambda metrics, step: [writer.add_scalar(*x, step) for x in metrics.items()])
            if "wandb" in args.report_to:
                import wandb

                file_id, project = folder / "wandb_run_id", os.getenv("WANDB_PROJECT", "plain-rlhf")
                run_id = file_id.read_text() if file_id.exists() else None
                tracker = wandb.init(project=project, dir=folder, id=run_id, config=asdict(args), resume="allow")
                at_end.push(lambda error, *_: tracker.finish(exit_code=int(error not in (None, Stopped))))
                file_id.write_text(tracker.id)
                tracker.name = folder.name
                tracker.define_metric("*", step_metric="step")  # on its own axis, W&B drops steps that a resume repeats
                self.trackers.append(lambda metrics, step: tracker.log(metrics | {"step": step}))


def push(args: Args, script: str, is_trial: bool = False) -> None:
    """Upload the model, its metrics and a card. args.yaml and the adapter stay, as they can hold local paths."""
    folder = Path(args.output_dir)
    names = ["model*.safetensors*", "config.json", "generation_config.json", "tokenizer.*", "tokenizer_config.json"]
    names += ["vocab.*", "merges.txt", "*piece*.model", "chat_template.jinja", "additional_chat_templates/*.jinja"]
    names += ["modeling_*.py", "configuration_*.py", "tokenization_*.py", "README.md", "metrics.jsonl"]
    with explained("--push_to_hub failed. It needs a valid --hub_model_id and a token that can write (hf auth login)"):
        name = huggingface_hub.create_repo(args.hub_model_id or folder.resolve().name, private=True, exist_ok=True)
        if is_trial:
            return huggingface_hub.auth_check(name.repo_id, write=True)
        base = None if os.path.isdir(args.model_name_or_path) else args.model_name_or_path
        header = huggingface_hub.ModelCardData(base_model=base, library_name="transformers", tags=["plain-rlhf"])
        numbers = json.dumps({flag: x for flag, x in asdict(args).items() if isinstance(x, int | float)})
        card, opening = folder / "README.md", f"---\n{header}\n---\n\nTrained with {script}.py:\n\n    "
        if not card.exists() or re.fullmatch(re.escape(opening) + r"\{.*\}\n", card.read_text(errors="replace")):
            card.write_text(f"{opening}{numbers}\n")  # but a card that the user has edited stays
        huggingface_hub.upload_folder(repo_id=name.repo_id, folder_path=folder, allow_patterns=names)
