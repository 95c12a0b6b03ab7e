"""Judge policies on the test rows of recipes/categories, whose words no training row has.

Plain transformers draws one sample for each row. A response has the right format if it begins with one of the four
words, so accuracy = format * accuracy within the format.

    python benchmarks/experiments/verifiable_reward.py HuggingFaceTB/SmolLM2-135M-Instruct runs/categories
"""

import math
import runpy
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
import tyro

from judge import load

TASK = runpy.run_path(str(Path(__file__).parents[2] / "recipes/categories/task.py"))


@dataclass
class Args:
    models: tyro.conf.Positional[tuple[str, ...]]
    rows: int = 400
    temperature: float = 0.7


def responses(path: str, prompts: list[str], temperature: float) -> list[str]:
    torch.manual_seed(0)
    model = load(transformers.AutoModelForCausalLM, path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path, padding_side="left")
    batch = tokenizer(prompts, return_tensors="pt", padding=True)
    ids = model.generate(**batch, do_sample=True, temperature=temperature, top_k=0, top_p=1.0, max_new_tokens=3)
    return tokenizer.batch_decode(ids[:, batch.input_ids.shape[1] :], skip_special_tokens=True)


def describe(rows: list[dict], texts: list[str]) -> str:
    right = sum(TASK["correct"](texts, [row["answer"] for row in rows]))
    listed = sum(TASK["first_word"](text) in map(str.lower, row["choices"]) for row, text in zip(rows, texts))
    accuracy = right / len(rows)
    error = math.sqrt(accuracy * (1 - accuracy) / len(rows))
    within = right / max(1, listed)
    return f"right {accuracy:.1%} ± {100 * error:.1f}, format {listed / len(rows):.1%}, right within it {within:.1%}"


def main(args: Args) -> None:
    rows = TASK["make_rows"]("test", args.rows)
    ((word, _),) = Counter(row["answer"] for row in rows).most_common(1)
    print(f"always {word!r}:", describe(rows, [word] * len(rows)))
    for place in range(4):
        print(f"always word {place + 1} of the four:", describe(rows, [row["choices"][place] for row in rows]))
    for path in args.models:
        texts = responses(path, [row["prompt"] for row in rows], args.temperature)
        print(f"{path}:", describe(rows, texts))
        for row, text in zip(rows[:5], texts):
            print(f"    {row['prompt']!r} -> {text!r}")


if __name__ == "__main__":
    main(tyro.cli(Args))
