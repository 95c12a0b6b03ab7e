"""Whether GRPO learns the help desk of recipes/tiny as well when its judge often fails.

The reward is recipes/judge. It asks a mock on the loopback address, which counts kind and rude words (the lists are
model-written). The mock refuses a share of the responses at random, with an error that is not retried. The scores that
are printed come from its rule on all held-out responses, including those that it refused.

    python sft.py --config recipes/tiny/sft.yaml
    python benchmarks/experiments/failing_judge.py --model runs/tiny-sft
"""

import io
import json
import os
import random
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from statistics import mean
from threading import Thread
from typing import Any
from unittest import mock

import tyro
import yaml

import rlhf_run

ROOT = Path(__file__).parents[2]
KIND = re.compile(
    r"\b(sorry|thanks?|happy|glad|gladly|please|welcome|delighted|help|of course|no worries|no problem)\b"
)
RUDE = re.compile(
    r"\b(stop|stupid|idiot|silly|liar|annoying|nuisance|whining|fault|yourself|whatever|nobody|go away|get lost"
    r"|too bad|deal with it|don't care|not my problem|leave me alone)\b"
)


@dataclass
class Args:
    model: str = "runs/tiny-sft"  # The policy to start from.
    failure_rates: tuple[float, ...] = (0.0, 0.15)  # Shares of the responses that the judge refuses.
    seeds: tuple[int, ...] = (0, 1, 2)
    total_episodes: int | None = None  # By default, as in recipes/tiny/grpo.yaml.
    eval_group_size: int = 16  # Responses for each held-out prompt, of which there are few.


def rate(response: str) -> int:
    """5, with 2 more for each kind word and 2 fewer for each rude one, within 0 to 10."""
    balance = len(KIND.findall(response.lower())) - len(RUDE.findall(response.lower()))
    return min(10, max(0, 5 + 2 * balance))


@contextmanager
def mock_judge(failure_rate: float, seed: int) -> Iterator[None]:
    """Serve the judge, and point the recipe at it."""
    asked: Counter[str] = Counter()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            rules, document = (turn["content"] for turn in body["messages"])
            asked[document] += 1  # each request has a draw of its own, whatever order the requests arrive in
            if random.Random(f"{seed} {asked[document]} {document}").random() < failure_rate:
                return self.send_error(400)
            verdict = rules.splitlines()[-1].removesuffix("N") + str(rate(json.loads(document)["response"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": verdict}}]}).encode())

        def log_message(self, *_: Any) -> None:
            pass

    class Server(HTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        variables = {"JUDGE_URL": f"http://127.0.0.1:{server.server_port}/v1", "no_proxy": "127.0.0.1"}
        try:
            with mock.patch.dict(os.environ, variables, JUDGE_MODEL="mock", JUDGE_API_KEY="unused"):
                yield
        finally:
            server.shutdown()


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def train(failure_rate: float, seed: int, args: Args) -> tuple[float, float, float]:
    """The share of unscored responses in training, and the held-out score at the start and at the end."""
    flags = yaml.safe_load((ROOT / "recipes/tiny/grpo.yaml").read_text())
    flags |= {"model_name_or_path": args.model, "dataset_name": str(ROOT / flags["dataset_name"]), "seed": seed}
    flags |= {"reward_model_path": None, "reward_fn": f"{ROOT}/recipes/judge/reward.py:reward"}
    flags["eval_group_size"] = args.eval_group_size
    flags["total_episodes"] = args.total_episodes or flags["total_episodes"]
    grpo = rlhf_run.load("grpo")  # the script alone needs a score for every response
    with tempfile.TemporaryDirectory() as folder, mock_judge(failure_rate, seed), redirect_stdout(io.StringIO()):
        grpo.main(grpo.Args(**flags | {"output_dir": folder}))
        metrics, samples = (read_rows(Path(folder, name)) for name in ("metrics.jsonl", "samples.jsonl"))
    start, end = (mean(rate(x["response"]) for x in samples if x["step"] == step) for step in (0, len(metrics)))
    return mean(row["objective/unscored"] for row in metrics), start, end


def report(name: str, unscored: float, start: float, end: float) -> None:
    print(f"{name}: {unscored:.1%} unscored, score {start:.2f} -> {end:.2f}", flush=True)


def main(args: Args) -> None:
    for failure_rate in args.failure_rates:
        results = []
        for seed in args.seeds:
            results.append(train(failure_rate, seed, args))
            report(f"{failure_rate:.0%} failing, seed {seed}", *results[-1])
        report(f"{failure_rate:.0%} failing, mean", *map(mean, zip(*results)))


if __name__ == "__main__":
    main(tyro.cli(Args))
