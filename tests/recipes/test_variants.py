"""What holds for every diff in recipes/variants."""

import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from patching import DIFFS, in_runner, patched, script_of

import rlhf_run
import tiny

WORDS = {"model_name_or_path": tiny.model(kind="words"), "reward_fn": f"{tiny.HOOKS}:a_then_b"}
TOOL = {"tool_fn": f"{Path(__file__).with_name('patching.py')}:tool", "tool_token": "e"}
BOTH_WAYS = [name for name in DIFFS if name != "tool_use"]
LINE = "# ==== The method ends here."


def settings(name):
    """Flags for two steps in which the variant's own code matters."""
    script, rows = script_of(name), None
    own = {"batch_size": 8, "total_episodes": 16, "num_mini_batches": 2} if script in tiny.RL else {}
    if name == "best_of_four":
        rows = [row | {"rejected_2": " go", "rejected_3": "!"} for row in tiny.ROWS[script]]
    if name == "distillation":
        own["ref_model_path"] = tiny.model(seed=1)
    if name == "pretraining_mix":
        own |= {"ptx_dataset_name": tiny.write_rows([{"text": text} for text in tiny.TEXTS]), "ptx_batch_size": 3}
    if name == "moving_reference":
        own["ref_update_steps"] = 1
    if name == "tool_use":
        own |= WORDS | TOOL
    if name == "dapo":  # groups of equal scores are then common
        own |= WORDS | {"response_length": 2}
    values = tiny.flags(script, rows, **own)
    return {flag: x for flag, x in values.items() if (name, flag) != ("distillation", "group_size")}


def run(name, values, way=in_runner, **changes):
    values = values | {"output_dir": str(tiny.new_folder() / "out")} | changes
    way(name).main(way(name).Args(**values))
    return tiny.result(values["output_dir"])


@pytest.mark.parametrize("name", DIFFS)
def test_a_diff_is_short_and_leaves_the_script_and_the_plumbing_alone(name):
    original, copy = tiny.ROOT / f"{script_of(name)}.py", Path(patched(name).__file__)
    assert copy.with_name(original.name).read_text() == original.read_text() != copy.read_text()
    assert copy.read_text().endswith(
        original.read_text().split(LINE if name in BOTH_WAYS else "# ---- Text and data")[1]
    )
    assert len(re.findall(r"(?m)^\+(?!\+\+)", DIFFS[name])) <= (90 if name == "tool_use" else 50)
    assert "arXiv:" in DIFFS[name].splitlines()[0]


@pytest.mark.parametrize("name", DIFFS)
def test_a_diff_leaves_no_unused_function_or_flag(name):
    def unused(module):
        text = Path(module.__file__).read_text()
        words = Counter(re.findall(r"\w+", text))
        functions = {x for x in re.findall(r"(?m)^def (\w+)", text) if words[x] < 2}
        return functions | {x for x in module.Args.__annotations__ if f"args.{x}" not in text}

    assert unused(patched(name)) <= unused(tiny.PLAIN[script_of(name)])


@pytest.mark.parametrize("name", BOTH_WAYS)
def test_python_and_the_runner_give_the_same_weights(name):
    """With a smaller epsilon, Adam follows rounding errors where the true gradient is 0, as for a key's bias."""
    values = settings(name) | {"eval_samples": 4, "save_steps": 0, "adam_epsilon": 1e-4}
    plain, scaled = run(name, values, patched), run(name, values)
    assert len(plain.metrics) == 2 and all(row["train/grad_norm"] > 0 for row in plain.metrics)
    assert any(key.startswith("eval/") for key in plain.metrics[-1])
    for a, b in zip(tiny.repeatable(plain.metrics), scaled.metrics, strict=True):
        assert a == pytest.approx({key: b[key] for key in a}, rel=1e-3, abs=1e-4)
    torch.testing.assert_close(plain.weights, scaled.weights, rtol=0, atol=2e-5)


def test_the_runner_refuses_tool_use_by_name_as_its_header_says():
    assert "only with `python`" in DIFFS["tool_use"].split("\n--- ")[0]
    with tiny.refused("grpo_tool_use.py", "`Text`", "python"):
        rlhf_run.load(patched("tool_use").__file__)


def test_tool_use_does_not_depend_on_the_micro_batch_size():
    large, small = (run("tool_use", settings("tool_use"), patched, micro_batch_tokens=size) for size in (4096, 1))
    assert len(large.metrics) == 2 and all(row["train/grad_norm"] > 0 for row in large.metrics)
    assert any(row["objective/tool_tokens"] for row in large.metrics)
    for a, b in zip(large.metrics, small.metrics, strict=True):
        assert a["train/grad_norm"] == pytest.approx(b["train/grad_norm"], rel=1e-3)
    torch.testing.assert_close(large.weights, small.weights, rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", BOTH_WAYS)
def test_two_processes_with_lora_and_small_micro_batches_train_as_one_does(name):
    values = settings(name) | {"use_peft": True, "save_steps": 0}
    one = run(name, values, micro_batch_tokens=4096)
    children = tiny.start(patched(name).__file__.removesuffix(".py"), values | {"micro_batch_tokens": 24}, 2)
    assert tiny.exit_codes(children) == [0, 0]
    two = tiny.result(values["output_dir"])
    assert len(one.metrics) == 2 and all(row["train/grad_norm"] > 0 for row in one.metrics)
    for a, b in zip(one.metrics, two.metrics, strict=True):
        assert a["train/grad_norm"] == pytest.approx(b["train/grad_norm"], rel=1e-3)
    torch.testing.assert_close(one.weights, two.weights, rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", ["dapo", "pretraining_mix"])
def test_a_variant_that_counts_its_own_batches_resumes_exactly(name):
    values = settings(name) | {"lr_scheduler_type": "constant"}
    half = run(name, values, total_episodes=8)
    tiny.assert_same_run(run(name, values), run(name, values, output_dir=str(half.folder), resume=True))


def test_a_resume_refuses_other_pretraining_texts():
    values = settings("pretraining_mix") | {"lr_scheduler_type": "constant"}
    half = run("pretraining_mix", values, total_episodes=8)
    tiny.write_rows([{"text": "other"}], Path(values["ptx_dataset_name"]))
    with tiny.refused(values["ptx_dataset_name"]):
        run("pretraining_mix", values, output_dir=str(half.folder), resume=True)


@pytest.mark.parametrize(
    "mode", [{}, {"use_peft": True}, {"dtype": "bfloat16"}, {"fsdp": True}, {"fsdp": True, "use_peft": True}], ids=str
)
def test_a_moving_reference_resumes_exactly(mode):
    name, processes = "moving_reference", 2 if "fsdp" in mode else 1
    values = settings(name) | {"lr_scheduler_type": "constant", "ref_update_steps": 2, "resume": True} | mode
    straight = values | {"output_dir": str(tiny.new_folder()), "total_episodes": 32}
    for flags in (straight, values | {"total_episodes": 24}, values | {"total_episodes": 32}):
        if processes == 1:
            run(name, flags, output_dir=flags["output_dir"])
        else:
            assert tiny.exit_codes(tiny.start(patched(name).__file__.removesuffix(".py"), flags, 2)) == [0, 0]
    tiny.assert_same_run(tiny.result(values["output_dir"]), tiny.result(straight["output_dir"]))
    if "dtype" not in mode:  # in bfloat16, rounding hides so small a KL
        kls = [row["objective/kl"] for row in tiny.result(values["output_dir"]).metrics]
        assert [abs(kl) < 1e-4 for kl in kls] == [True, False, True, False]


@pytest.mark.parametrize(
    ("name", "flag", "value"),
    [
        ("cispo", "max_ratio", 0.5),
        ("dapo", "max_sampling_rounds", 0),
        ("distillation", "ref_model_path", None),
        ("high_entropy", "top_entropy_share", 0),
        ("high_entropy", "top_entropy_share", 20),
        ("moving_reference", "ref_update_steps", 0),
        ("pretraining_mix", "ptx_dataset_name", ""),
        ("pretraining_mix", "ptx_dataset_name", "missing.txt"),
        ("pretraining_mix", "ptx_dataset_name", __file__),
        ("pretraining_mix", "ptx_batch_size", 0),
        ("rejection_sampling", "num_mini_batches", 5),
        ("tool_use", "tool_fn", ""),
        ("tool_use", "tool_token", "</tool_call>"),
        ("tool_use", "tool_token", "<eos>"),
    ],
)
def test_a_bad_flag_is_named(name, flag, value):
    for way in (patched, in_runner) if name in BOTH_WAYS else (patched,):
        with tiny.refused(f"--{flag}"):
            run(name, settings(name), way, **{flag: value})


@pytest.mark.parametrize("name", ["moving_reference", "simpo"])
def test_another_reference_is_refused_before_any_update(name, seen):
    with tiny.refused("--ref_model_path"):
        run(name, settings(name) | ({} if name == "simpo" else {"ref_update_steps": 100}), ref_model_path=tiny.model())
    assert not seen.grads


@pytest.mark.parametrize("way", [patched, in_runner])
def test_a_teacher_with_other_tokens_is_refused(way):
    teacher = tiny.model(kind="words", vocab_size=300)  # it has enough embeddings, but they are for other tokens
    with tiny.refused(teacher, "vocabulary"):
        run("distillation", settings("distillation"), way, ref_model_path=teacher)


def test_python_leaves_a_teacher_with_a_shorter_context_to_the_runner():
    values = settings("distillation") | {"ref_model_path": tiny.model("llama", max_position_embeddings=32)}
    with tiny.refused("--max_prompt_length") as refusal:
        run("distillation", values, patched)
    assert refusal.typename == "NeedsRunner"
    plain = run("distillation", values, patched, max_prompt_length=26)
    torch.testing.assert_close(plain.weights, run("distillation", values).weights, rtol=0, atol=2e-5)
