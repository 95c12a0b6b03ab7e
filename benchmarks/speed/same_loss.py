"""Check that dpo.py and grpo.py log the losses and gradient norms that TRL's trainers do.

Both sides take four steps on one batch. In GRPO, TRL is given the responses that we sampled. Its model has rotary
positions, because TRL pads prompts on the left without position ids, which changes GPT-2's log-probs.

    python benchmarks/speed/same_loss.py
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from unittest import mock

import dpo
import grpo
import workloads
from peers import peer_python

STEPS, LEARNING_RATE, TOLERANCE = 4, 2e-6, 1e-3
ROTARY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run_grpo(flags: dict) -> list[dict]:
    """Returns each step's responses, under their prompts."""
    steps: list[dict] = []

    def recorded(*inputs: Any, roll_out: Any = grpo.roll_out, **options: Any) -> Any:
        rollout = roll_out(*inputs, **options)
        print("Response lengths:", [sample["length"] for sample in rollout.samples])
        steps.append({})
        for ids, start in rollout.texts:
            steps[-1].setdefault(str(ids[:start]), []).append(ids[start:])
        return rollout

    with mock.patch.object(grpo, "roll_out", recorded):
        grpo.main(grpo.Args(**flags))
    return steps


def agrees(work: workloads.Workload, folder: Path) -> bool:
    (rows := folder / "rows.jsonl").write_text("".join(json.dumps(x) + "\n" for x in workloads.make_rows(work, None)))
    flags = workloads.our_flags(work, work.model, "")
    flags |= {"dataset_name": str(rows), "output_dir": str(folder / "ours")}
    rate = LEARNING_RATE * (10 if work.script == "grpo" else 1)
    config: dict[str, Any] = {"learning_rate": rate, "adam_epsilon": 1e-5, "logging_steps": 1}
    job = asdict(work) | {"rows": str(rows), "output_dir": str(folder), "steps": STEPS, "config": config}
    if work.script == "dpo":
        config["lr_scheduler_type"] = "cosine"
        flags |= {"learning_rate": rate, "num_train_epochs": STEPS}
        dpo.main(dpo.Args(**flags))
    else:
        flags["stop_token"] = "eos"
        job["responses"] = run_grpo(flags | {"learning_rate": rate, "total_episodes": STEPS * work.batch_size})
    command = [str(peer_python(work.release)), str(Path(__file__).with_name("trl_trainers.py")), json.dumps(job)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    ours = map(json.loads, (folder / "ours" / "metrics.jsonl").read_text().splitlines())
    gaps = []
    for own, theirs in zip(ours, json.loads((folder / "history.json").read_text())):
        for key in ("loss", "grad_norm"):
            print(f"{work.script}, step {own['step']}, {key}: {own[f'train/{key}']:.6f}, TRL {theirs[key]:.6f}")
            gaps.append(abs(own[f"train/{key}"] - theirs[key]) / max(abs(theirs[key]), 1e-3))
    print(f"{work.script}: the largest relative difference is {max(gaps):.1e}")
    return len(gaps) == 2 * STEPS and max(gaps) < TOLERANCE


def main() -> None:
    small: dict[str, Any] = {"steps": 1, "lengths": workloads.Span(3, 12), "micro_batch": 4}
    pairs = replace(workloads.WORKLOADS["K"], model=workloads.GPT2, batch_size=8, **small)
    groups = replace(workloads.WORKLOADS["I"], model=ROTARY, batch_size=16, response_length=8, **small)
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        if not all([agrees(pairs, Path(first)), agrees(groups, Path(second))]):
            sys.exit("The two sides disagree.")


if __name__ == "__main__":
    main()
