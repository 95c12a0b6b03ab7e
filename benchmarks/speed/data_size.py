"""How the runner's start and heap grow with the number of chats, and how soon an absurd row is refused. Linux only.

python benchmarks/speed/data_size.py
"""

import json
import subprocess
import tempfile
import time
from pathlib import Path
from threading import Thread

import transformers

from measure import Trainee, our_side
from overheads import MODEL, write_chats


def first_step(trainee: Trainee) -> str:
    """The heap is the process's anonymous memory, which leaves out mapped files."""
    heap, began, turn = 0.0, time.perf_counter(), Thread(target=trainee.turn, args=[1])
    with trainee:
        turn.start()
        while turn.is_alive():
            heap = max(heap, trainee.gigabytes("RssAnon") if trainee.process else 0)
            turn.join(0.05)
    return f"{time.perf_counter() - began:.1f} s, peak heap {1000 * heap:.0f} MB"


def main(folder: Path) -> None:
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=1)  # so small that the data is all that counts
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "model")
    flags = {"model_name_or_path": folder / "model", "tokenizer_name": MODEL, "batch_size": 4}
    flags |= {"dataset_name": folder / "rows.jsonl", "eval_samples": 0}
    for count in (10_000, 100_000, 1_000_000):
        write_chats(folder / "rows.jsonl", count)
        print(f"{count:,} chats: {first_step(our_side('runner', 'sft', flags, folder / str(count)))}", flush=True)
    (folder / "rows.jsonl").write_text(json.dumps({"text": "a" * 100_000_000}))
    command, began = our_side("runner", "sft", flags, folder / "absurd").command, time.perf_counter()
    refusal = subprocess.run(command, capture_output=True, text=True)
    print(f"a row of 100 MB: {time.perf_counter() - began:.1f} s, {refusal.stderr.strip()}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
