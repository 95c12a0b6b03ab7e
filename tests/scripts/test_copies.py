"""The runner obeys all of an edited copy, or else refuses it by name."""

import ast
import gzip
import runpy

import pytest
import torch
from both_ways import LINE, assert_same_result, command_line, copy, run, source

import rlhf_run
import rlhf_run.command
import tiny

ABOVE = "def make_optimizer("
GUARD = 'if __name__ == "__main__":'


@pytest.mark.parametrize(
    ("script", "old", "new", "names"),
    [
        ("ppo", "cdf = logprobs.exp()", "cdf = logprobs.mul(2).exp()", ["`draw`", "models/sampling.py"]),
        ("grpo", "scores - penalty", "scores + penalty", ["`Models`", "stages/grpo.py"]),
        ("sft", "max_norm or math.inf", "1.0", ["`Run`", "run/steps.py"]),
        ("dpo", "else 512", "else 256", ["`MICRO_BATCH_TOKENS`"]),
        ("reward_model", "@lru_cache(maxsize=1)\n", "", ["`shuffled`"]),
        ("sft", GUARD, f"def mine(): pass\n{GUARD}", ["`mine`"]),
        ("sft", GUARD, f"Run.log = print\n{GUARD}", ["Run.log"]),
        ("sft", "    cli()", "    main(Args(seed=1))", ["`__main__`"]),
        ("dpo", ABOVE, f"def token_logprobs(*_): pass\n{ABOVE}", ["`token_logprobs`"]),
        ("dpo", ABOVE, f"from copy import copy as deepcopy\n{ABOVE}", ["`deepcopy`"]),
        ("sft", ABOVE, f"if True:\n    def token_logprobs(*_): pass\n{ABOVE}", ["`token_logprobs`"]),
        ("sft", ABOVE, f"try:\n    from math import log as token_logprobs\nfinally: pass\n{ABOVE}", ["token_logprobs"]),
    ],
    ids=lambda x: x[0] if isinstance(x, list) else "",
)
def test_an_edit_that_only_the_second_part_would_obey_is_refused_by_name(script, old, new, names):
    with tiny.refused("mine.py", *names):
        rlhf_run.load(copy(source(script), old, new))


def test_an_edit_is_found_though_the_line_was_deleted():
    with tiny.refused("`Run`"):
        rlhf_run.load(copy(source("sft"), LINE, "#", "max_norm or math.inf", "1.0"))


def test_each_module_that_a_refusal_names_exists():
    for module in [*rlhf_run.second_part.JOBS, *(f"stages/{script}.py" for script in tiny.PLAIN)]:
        assert (tiny.ROOT / "tools/rlhf_run" / module).exists(), module


def test_comments_and_formatting_do_not_count(script):
    method, line, rest = source(script).partition(LINE)
    rest = ast.unparse(ast.parse("#" + rest)).replace("Counts the steps.", "My notes.")
    path = copy(f"{method}{line} Below are my notes.\n{rest}  # and another\n".replace("\n", "\r\n"))
    tiny.assert_same_run(tiny.run(script, module=rlhf_run.load(path)), tiny.run(script))


def test_a_copy_whose_second_part_is_deleted_runs(script):
    module = rlhf_run.load(copy(source(script).partition(LINE)[0]))
    tiny.assert_same_run(tiny.run(script, module=module, eval_samples=1), tiny.run(script, eval_samples=1))


def test_a_file_that_is_no_script_is_refused():
    with tiny.refused("mine.py", "train"):
        rlhf_run.load(copy("x = 1"))


TERMS = {"sft": "loss**2", "reward_model": "scores[:, 0] ** 2", "dpo": "-logprobs[:, 0]"}


def experiment(script):
    """A copy with a new flag, a new term in the loss, another optimiser and a `break`."""
    backward, end = "(loss * share).sum().backward()", "optimizer.zero_grad()\n"
    changes = ["    # The method\n", "    # The method\n    extra: float = 0.0  # The weight of my term.\n"]
    changes += [backward, f"((loss + args.extra * {TERMS.get(script, '-entropy')}) * share).sum().backward()"]
    changes += ["optim.AdamW(", "optim.SGD(", "eps=args.adam_epsilon, fused=True", "momentum=0.9"]
    return copy(source(script), *changes, end, f"{end}        if step == 3: break\n")


def settings(script, steps=9, **changes):
    flags = {"extra": 0.3, "learning_rate": 0.02, "lr_scheduler_type": "constant", "eval_samples": 1}
    return tiny.flags(script, **flags | tiny.length(script, steps) | changes)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two processes need two GPUs, or none")
def test_an_experiment_gives_the_same_weights_alone_and_on_two_shards(script):
    path, values = experiment(script), settings(script, fsdp=True)
    module = tiny.imported(path)
    alone, without_the_term = run(module, settings(script)), run(module, settings(script, extra=0))
    assert tiny.exit_codes(tiny.start(path.with_suffix(""), values, processes=2)) == [0, 0]
    assert_same_result(alone, tiny.result(values["output_dir"]))
    assert len(alone.metrics) == 3
    assert max((x - without_the_term.weights[name]).abs().max() for name, x in alone.weights.items()) > 1e-4


def test_an_experiment_resumes_under_lora(script):
    module, flags = rlhf_run.load(experiment(script)), {"use_peft": True, "eval_steps": 1}
    values = settings(script, 1, resume=True, **flags)
    first = tiny.run(script, module=module, **values)
    resumed = tiny.run(script, module=module, **values | tiny.length(script, 9))
    straight = tiny.run(script, module=module, **settings(script, **flags))
    torch.testing.assert_close(resumed.weights, straight.weights, atol=0, rtol=0)
    assert tiny.repeatable(resumed.metrics) == tiny.repeatable(straight.metrics)
    assert len(resumed.metrics) == 3 and any(not x.equal(first.weights[name]) for name, x in resumed.weights.items())


def test_a_copy_of_a_script_of_version_0_5_runs_with_python_and_through_the_runner():
    """It has all of its machinery inside it, and so takes LoRA."""
    text = gzip.decompress((tiny.ROOT / "tests/released/grpo_0.5.py.gz").read_bytes()).decode()
    path = str(copy(text))
    alone, through = (tiny.flags("grpo", use_peft=True) for _ in range(2))
    with command_line([path, *tiny.argv(alone)]):
        runpy.run_path(path, run_name="__main__")
    with command_line(["rlhf-run", path, *tiny.argv(through)]):
        rlhf_run.command.cli()
    old = tiny.result(alone["output_dir"])
    tiny.assert_same_run(old, tiny.result(through["output_dir"]))
    torch.testing.assert_close(old.weights, tiny.run("grpo", use_peft=True).weights, atol=2e-5, rtol=0)
