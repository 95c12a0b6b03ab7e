"""Teach a tiny model to work a problem out before it answers: sft.py, then grpo.py, then a figure. It needs no network.

A fifth of the demonstrations show their working, so after SFT the model mostly guesses. GRPO rewards only the answer.
Accuracy rises, and responses grow longer, because RL amplifies a strategy that the model already had.
GRPO goes through the runner, because it evaluates on a file of its own.

    pip install -e ".[plot]"
    python recipes/parity/run.py

To test an idea, give an edited copy of grpo.py. The original and the copy both train from each seed's SFT model, and a
table compares them. Finished runs are not repeated, so a second idea costs only its own runs.

    python recipes/parity/run.py --script my_grpo.py --seed 0 1 2
    rlhf-report runs/parity/seed-*/grpo runs/parity/seed-*/my_grpo --output report.html
"""

import hashlib
import json
import shlex
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import torch
import tyro
import yaml

import rlhf_run
import sft
from recipes.parity import task
from rlhf_report import Group, draw, read_run, table_text

HERE = Path(__file__).parent
GRPO = HERE.resolve().parents[1] / "grpo.py"


@dataclass
class Args:
    output_dir: Path = Path("runs/parity")  # It gets a folder for each seed.
    seed: tuple[int, ...] = (0,)  # One or more. Each has its own first weights, data and SFT.
    script: Path | None = None  # An edited copy of grpo.py, to run beside the original. Its runs take its name.
    worked_share: float = 0.2  # The share of the demonstrations that show their working.


class Point(NamedTuple):
    """An evaluation on the unseen prompts."""

    episodes: int
    accuracy: float
    length: float


def load_script(path: Path) -> Any:
    """grpo.py or an edited copy of it, as `rlhf-run` would run it."""
    if not path.is_file():
        sys.exit(f"error: --script {path} is not a file")
    try:
        script = rlhf_run.load(path)
    except rlhf_run.InputError as error:
        sys.exit(f"error: --script: {error}")
    if not hasattr(script.Args, "reward_fn"):
        sys.exit(f"error: --script {path} is not a copy of grpo.py")
    return script


def fingerprint(*inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def is_finished(folder: Path, stamp: str) -> bool:
    """A finished run leaves its stamp in a file. Any other work in the folder is neither reused nor overwritten."""
    if (folder / "finished").is_file() and (folder / "finished").read_text() == stamp:
        return True
    if any(folder.glob("*")):
        problem = "is unfinished, or has other code or settings"
        sys.exit(f"error: {folder} {problem}: move or delete it, or choose another --output_dir")
    return False


def run_sft(folder: Path, seed: int, worked_share: float = Args.worked_share) -> None:
    """Build the model and the data in `folder`, and train folder/sft."""
    stamp = fingerprint(seed, worked_share, (HERE / "sft.yaml").read_text(), Path(task.__file__).read_bytes())
    if is_finished(folder, stamp):
        return
    task.make_model(folder / "random", seed)
    task.make_data(folder, worked_share, seed)
    paths = {"model_name_or_path": "random", "dataset_name": "demonstrations.jsonl", "output_dir": "sft"}
    flags = [f"--{flag}={folder / name}" for flag, name in paths.items()]
    sft.main(sft.parse([f"--config={HERE / 'sft.yaml'}", f"--seed={seed}", *flags]))
    (folder / "finished").write_text(stamp)


def run_rl(folder: Path, name: str, seed: int, path: Path = GRPO, **changes: Any) -> Path:
    """Train folder/name from folder/sft, with grpo.py or an edited copy of it."""
    script = load_script(path)
    settings = yaml.safe_load((HERE / "grpo.yaml").read_text()) | {"reward_fn": f"{HERE / 'task.py'}:reward"} | changes
    if not hasattr(script.Args, "kl_coef"):  # a variant that has no KL penalty to turn off
        del settings["kl_coef"]
    stamp = fingerprint(seed, settings, path.read_bytes())
    if not is_finished(folder / name, stamp):
        paths = {"model_name_or_path": "sft", "dataset_name": "prompts.jsonl", "eval_dataset_name": "unseen.jsonl"}
        settings |= {flag: str(folder / file) for flag, file in paths.items()}
        script.main(script.Args(**settings, seed=seed, output_dir=str(folder / name)))
        (folder / name / "finished").write_text(stamp)
    return folder / name


def read_curve(folder: Path) -> list[Point]:
    """Accuracy is judged again from the responses, so it is true whatever the run's reward was."""
    batch_size, by_step = yaml.safe_load((folder / "args.yaml").read_text())["batch_size"], defaultdict(list)
    for sample in map(json.loads, (folder / "samples.jsonl").read_text().splitlines()):
        by_step[sample["step"]].append(sample)
    curve = []
    for step, samples in by_step.items():
        accuracy = mean(task.is_right(x["response"], x["row"]["answer"]) for x in samples)
        curve.append(Point(step * batch_size, accuracy, mean(x["length"] for x in samples)))
    return curve


def summary(curve: list[Point]) -> str:
    start, end = curve[0], curve[-1]
    return f"accuracy {start.accuracy:.1%} -> {end.accuracy:.1%}, tokens {start.length:.1f} -> {end.length:.1f}"


def save_figure(groups: list[Group], path: Path) -> None:
    figure = draw(groups, y=["eval/scores", "eval/response_length"], x="episode")
    figure.axes[0].set_ylabel("accuracy on unseen prompts")
    figure.axes[1].set_ylabel("tokens in a response")
    figure.savefig(path, dpi=100)


def main(args: Args) -> None:
    if not args.seed or len(set(args.seed)) < len(args.seed):
        sys.exit("error: --seed needs one or more different numbers")
    scripts = {"grpo": GRPO}
    if args.script:
        load_script(args.script)  # a bad copy is refused before any training
        is_taken = args.script.stem in ("grpo", "sft", "random", "finished")  # by the recipe's own files
        scripts["copy" if is_taken else args.script.stem] = args.script

    groups = [Group(name, []) for name in scripts]
    for seed in args.seed:
        folder = args.output_dir / f"seed-{seed}"
        run_sft(folder, seed, args.worked_share)
        for group in groups:
            group.runs.append(read_run(run_rl(folder, group.label, seed, scripts[group.label])))

    save_figure(groups, args.output_dir / "parity.png")
    print(f"\n{table_text(groups)}\n")
    for group in groups:
        for seed, run in zip(args.seed, group.runs):
            print(f"{group.label}, seed {seed}: {summary(read_curve(run.folder))}")
    command = shlex.join(["rlhf-report", *(str(run.folder) for group in groups for run in group.runs)])
    print(f"See {args.output_dir / 'parity.png'}. For a page with samples and the differences in code:\n    {command}")


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # as the scripts' own command lines do, for speed on a CPU
    main(tyro.cli(Args, description=__doc__, use_underscores=True))
