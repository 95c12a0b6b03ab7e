"""Ways to run the short scripts, through `main` and the files that it writes."""

import contextlib
import io
from pathlib import Path

import pytest

import tiny
from minimal import dpo, grpo, ppo, reward_model, sft

SCRIPTS = {"sft": sft, "reward_model": reward_model, "ppo": ppo, "dpo": dpo, "grpo": grpo}
ROWS = tiny.ROWS | {"dpo": tiny.ROWS["reward_model"], "grpo": tiny.ROWS["ppo"]}
SAMPLING = ["ppo", "grpo"]
PAIRS = ["reward_model", "dpo"]
WORDS = tiny.model(kind="words")  # its tokens are <eos>, a, b, c, d, e
RECORDING = """
import json
def reward(prompts, responses, **columns):
    scores = {expression}
    with open({log!r}, "a") as file:
        print(json.dumps(dict(columns, prompts=prompts, responses=responses, scores=scores)), file=file)
    return scores
"""


def each(*scripts):
    return pytest.mark.parametrize("script", scripts or SCRIPTS)


def flags(script, rows=None, **changes):
    """Flags for two quick steps."""
    values = tiny.flags("ppo" if script in SAMPLING else "sft", rows or ROWS[script])
    return values | ({"group_size": 2} if script == "grpo" else {}) | changes


def run(script, rows=None, module=None, **changes):
    """What the run wrote, and in `printed` what it printed."""
    module, values = module or SCRIPTS[script], flags(script, rows, **changes)
    with contextlib.redirect_stdout(io.StringIO()) as out:
        module.main(module.Args(**values))
    result = tiny.result(values["output_dir"])
    result.printed = out.getvalue().replace(values["output_dir"], "")
    return result


def run_recorded(script, expression, rows=None, module=None, **changes):
    """With this expression as the reward function. `batches` has what each call was given, and its scores."""
    folder = tiny.new_folder()
    (folder / "hook.py").write_text(RECORDING.format(expression=expression, log=str(folder / "calls")))
    result = run(script, rows, module, reward_fn=f"{folder}/hook.py:reward", **changes)
    result.batches = tiny.read_rows(folder / "calls")
    return result


def assert_refused(script, names, rows=None, **changes):
    """It stops before training and leaves no folder, and its last line has each of the names."""
    values = flags(script, rows, **changes)
    existed = Path(values["output_dir"]).exists()
    with pytest.raises((AssertionError, SystemExit, OSError, ValueError)) as refusal:
        SCRIPTS[script].main(SCRIPTS[script].Args(**values))
    assert [name for name in names if str(name) not in str(refusal.value).splitlines()[-1]] == []
    assert Path(values["output_dir"]).exists() == existed


def gap(a, b):
    """The largest difference between two runs' weights."""
    assert a.weights.keys() == b.weights.keys()
    return max((a.weights[name] - b.weights[name]).abs().max().item() for name in a.weights)


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def as_chat(row):
    return {key: [turn("user" if key == "prompt" else "assistant", x.strip())] for key, x in row.items()}
