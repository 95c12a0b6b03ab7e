"""What researchers do to a copy of a script works with LoRA, on two processes and through a resume."""

import os
import signal
from collections import Counter
from functools import cache

import pytest
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_pre_hook

import rlhf_run
import tiny
from tiny import assert_same_run

CONSTANT = {"lr_scheduler_type": "constant", "eval_samples": 1}
START_OF_A_STEP = "        for group in optimizer.param_groups:\n"
END_OF_THE_UPDATES = "optimizer.zero_grad()\n"
two_processes = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two processes need two GPUs, or none")


@cache
def edited(script, *changes):
    """A copy in which each text, all within the method, is replaced by the one that follows it."""
    method, line, rest = (tiny.ROOT / f"{script}.py").read_text(encoding="utf-8").partition("# ==== The method ends")
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert method.count(old) == 1, old
        method = method.replace(old, new)
    (path := tiny.new_folder() / "edited.py").write_text(method + line + rest, encoding="utf-8")
    return rlhf_run.load(path)


def in_the_loop(script, code, place=START_OF_A_STEP):
    lines = "".join(f"        {line}\n" for line in code.strip().splitlines())
    return edited(script, place, lines + place if place == START_OF_A_STEP else place + lines)


def steps(script, count, **changes):
    return CONSTANT | tiny.length(script, count) | changes


def resumed(script, module, count=3, **flags):
    """A run that is made in two goes."""
    values = tiny.flags(script, **steps(script, 1, resume=True, **flags), eval_steps=1)
    tiny.run(script, module=module, **values)
    return tiny.run(script, module=module, **values | tiny.length(script, count))


def on_two_processes(script, module, values):
    assert tiny.exit_codes(tiny.start(module.path.with_suffix(""), values, processes=2)) == [0, 0]
    return tiny.result(values["output_dir"])


def shift(run):
    return getattr(transformers.AutoConfig.from_pretrained(run.folder), "score_mean", None)


BREAKS = {"after the update": ("if step == 2: break", END_OF_THE_UPDATES), "before it": ("if step == 3: break",)}


@pytest.mark.parametrize(("where", "use_peft"), list(zip(BREAKS, [False, True])))
def test_a_break_evaluates_and_saves_like_the_last_step(script, where, use_peft):
    module, flags = in_the_loop(script, *BREAKS[where]), tiny.flags(script, **steps(script, 9, use_peft=use_peft))
    broken, short = tiny.run(script, module=module, **flags), tiny.run(script, **steps(script, 2, use_peft=use_peft))
    assert_same_run(broken, short)
    assert shift(broken) == shift(short) != 0
    assert_same_run(tiny.run(script, module=module, **flags, resume=True), short)  # it stays finished
    longer = tiny.run(script, **flags | tiny.length(script, 3), resume=True)  # and goes on without the break
    torch.testing.assert_close(longer.weights, tiny.run(script, **steps(script, 3, use_peft=use_peft)).weights)


def test_a_break_on_the_last_evaluation_holds_through_a_resume():
    module = in_the_loop("sft", 'if run.state["logged"].get("eval/loss", 99) < args.max_length / 10: break')
    flags = steps("sft", 40, eval_steps=1, learning_rate=0.01, max_length=45)
    straight, values = tiny.run("sft", module=module, **flags), tiny.flags("sft", **flags)
    losses = [row["eval/loss"] for row in straight.metrics]
    assert len(losses) > 1 and losses[-1] < 4.5 <= min(losses[:-1])
    with register_optimizer_step_pre_hook(lambda *_: os.kill(os.getpid(), signal.SIGTERM)), tiny.refused("--resume"):
        tiny.run("sft", module=module, **values)
    assert_same_run(tiny.run("sft", module=module, **values, resume=True), straight)


def test_a_break_before_any_update_is_an_error():
    with tiny.refused("first update"):
        tiny.run("dpo", module=in_the_loop("dpo", "break"))


@two_processes
@pytest.mark.parametrize(
    ("script", "where", "mode"),
    [("reward_model", "after the update", {"fsdp": True}), ("ppo", "before it", {"use_peft": True})],
)
def test_two_processes_take_a_break_together(script, where, mode):
    values = tiny.flags(script, **steps(script, 9, adam_epsilon=1e-3, **mode))
    two = on_two_processes(script, in_the_loop(script, *BREAKS[where]), values)
    one = tiny.run(script, **steps(script, 2, adam_epsilon=1e-3, **mode | {"fsdp": False}))
    torch.testing.assert_close(two.weights, one.weights, atol=1e-5, rtol=0)
    assert two.metrics[-1].keys() == one.metrics[-1].keys() and shift(two) == pytest.approx(shift(one), abs=1e-4)


KEEPS = """
if step == 1:
    run.state["mine"] = {7: [torch.ones(2, dtype=torch.bfloat16), (1, "a")], "$": Counter([3]), (1, 2): None}
run.state["mine"][7][0] *= 2
run.state["mine"]["$"][step] += 1
run.state["weight"] = next(iter(run.weights.values())).sum()
run.metrics |= {"mine": run.state["mine"][7][0][:1], "count": np.int64(run.state["mine"]["$"][3])}
"""


def test_the_state_keeps_tensors_and_keys_and_a_tensor_is_logged_as_a_number(script, monkeypatch):
    module = in_the_loop(script, KEEPS)
    with tiny.watching([module], monkeypatch) as seen:
        out = resumed(script, module, use_peft=True)
    assert [(row["mine"], row["count"]) for row in out.metrics] == [(2, 1), (4, 1), (8, 2)]
    mine = seen.runs[-1].state["mine"]
    tensor, pair = mine.pop(7)
    assert (tensor.dtype, pair) == (torch.bfloat16, (1, "a")) and mine == {"$": Counter([1, 2, 3, 3]), (1, 2): None}


@pytest.mark.parametrize("value", ["{'deep': [np.zeros(2)]}", "{1, 2}", "optimizer"])
def test_what_the_state_cannot_keep_is_refused_in_the_first_step_by_name(value):
    flags = tiny.flags("sft", max_steps=200)
    with tiny.refused("run.state['mine']"):
        tiny.run("sft", module=in_the_loop("sft", f"run.state['mine'] = {value}"), **flags)
    assert len(tiny.result(flags["output_dir"]).metrics) == 1


def with_optimiser(script, name, options=""):
    return edited(script, "optim.AdamW(", f"optim.{name}(", ", eps=args.adam_epsilon, fused=True", options)


@pytest.mark.parametrize(
    ("script", "name", "options"),
    [
        ("sft", "SGD", ", momentum=0.9"),
        ("reward_model", "Adagrad", ""),
        ("dpo", "RMSprop", ""),
        ("ppo", "NAdam", ""),
        ("grpo", "Adafactor", ""),
    ],
)
@pytest.mark.parametrize("use_peft", [False, True])
def test_another_optimiser_resumes_exactly(script, name, options, use_peft):
    module, flags = with_optimiser(script, name, options), steps(script, 3, use_peft=use_peft, eval_steps=1)
    straight = tiny.run(script, module=module, **flags)
    in_two_goes = resumed(script, module, use_peft=use_peft)
    torch.testing.assert_close(in_two_goes.weights, straight.weights, atol=0, rtol=0)
    assert tiny.repeatable(in_two_goes.metrics) == tiny.repeatable(straight.metrics)
    assert tiny.repeatable(straight.metrics) != tiny.repeatable(tiny.run(script, **flags).metrics)


@two_processes
def test_another_optimiser_and_a_tensor_in_the_state_resume_on_two_shards():
    count = "        run.state['sum'] = run.metrics['sum'] = run.state.get('sum', torch.zeros(1)) + step\n"
    changes = ["optim.AdamW(", "optim.SGD(", "eps=args.adam_epsilon, fused=True", "momentum=0.9"]
    module = edited("dpo", *changes, START_OF_A_STEP, count + START_OF_A_STEP)
    values = tiny.flags("dpo", **steps("dpo", 1, resume=True, fsdp=True, learning_rate=0.1))
    on_two_processes("dpo", module, values)
    two = on_two_processes("dpo", module, values | {"max_steps": 3})
    one = tiny.run("dpo", module=module, **steps("dpo", 3, learning_rate=0.1))
    torch.testing.assert_close(two.weights, one.weights, atol=1e-5, rtol=0)
    assert [row["sum"] for row in two.metrics] == [1, 3, 6]


def test_a_weight_that_no_checkpoint_would_keep_is_refused():
    with tiny.refused("optimiser"):
        tiny.run(
            "sft",
            module=edited("sft", "[matrices, others]", '[matrices, others, {"params": [nn.Parameter(torch.ones(1))]}]'),
        )


@pytest.mark.parametrize("value", [-2.5, float("inf"), None])
def test_a_new_flag_has_no_rule_that_its_author_did_not_write(script, value, monkeypatch):
    module = edited(script, "    # The method\n", "    # The method\n    bonus: float | None = 1.0  # Mine.\n")
    with tiny.watching([module], monkeypatch) as seen:
        tiny.run(script, module=module, bonus=value, **tiny.length(script, 1))
    assert seen.runs[0].args.bonus == value


@two_processes
def test_a_loss_with_weights_of_its_own_gets_nothing_from_a_filler():
    """A batch of one row leaves the second process only a filler."""
    module = edited("sft", "(loss * share).sum()", "loss.sum()")
    values = tiny.flags("sft", batch_size=1, max_steps=1)
    one = tiny.run("sft", module=module, batch_size=1, max_steps=1).metrics[0]
    assert on_two_processes("sft", module, values).metrics[0]["train/grad_norm"] == one["train/grad_norm"]


@pytest.mark.parametrize("changes", [{"batch_size": 0}, {"lr_scheduler_type": "steep"}, {"dataset_name": "no.csv"}])
def test_a_sweep_can_catch_bad_input_as_an_exception(script, changes):
    with pytest.raises(rlhf_run.InputError):
        tiny.run(script, **changes)
    assert issubclass(rlhf_run.InputError, Exception)
