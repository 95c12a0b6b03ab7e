"""Repeat a run of `ppo.py --demo` with trl 0.11.4, on the same prompts and settings, to plot the two together.

python benchmarks/speed/sentiment.py --like runs/ours-0 --output_dir runs/trl-0
"""

import json
import os
import subprocess
from pathlib import Path

import tyro
import yaml

from peers import peer_python
from ppo import Args
from ppo import main as run_ppo


def prompts_of(run: Path) -> list[str]:
    return [json.loads(line)["prompt"] for line in (run / "samples.jsonl").read_text().splitlines()]


def main(like: Path, output_dir: Path) -> None:
    demo = Args(**yaml.safe_load((like / "args.yaml").read_bytes()))
    output_dir.mkdir(parents=True)
    listing = output_dir / "all-prompts"  # an evaluation on the training split writes out the built-in prompts
    run_ppo(Args(demo=True, total_episodes=0, dataset_eval_split="train", eval_samples=9999, output_dir=str(listing)))
    rows = [{"prompt": prompt} for prompt in prompts_of(listing) if prompt not in prompts_of(like)]
    (output_dir / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {"seed": demo.seed, "learning_rate": demo.learning_rate, "init_kl_coef": demo.kl_coef}
    job = {name: getattr(demo, name) for name in ("batch_size", "response_length", "warmup_steps", "num_shared_layers")}
    job |= {"model": demo.model_name_or_path, "scorer": demo.reward_model_path}
    job |= {"steps": demo.total_episodes // demo.batch_size, "epochs": demo.num_ppo_epochs}
    job |= {"micro_batch": demo.batch_size // demo.num_mini_batches}
    job |= {"config": config | {"gradient_accumulation_steps": 1}}
    job |= {"rows": str(output_dir / "prompts.jsonl"), "output_dir": str(output_dir)}
    command = [str(peer_python("0.11.4")), str(Path(__file__).with_name("trl_value_head.py")), json.dumps(job)]
    subprocess.run(command, check=True, env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"})


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
