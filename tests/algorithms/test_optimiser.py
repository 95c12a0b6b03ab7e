"""The optimiser, against AdamW written out in float64."""

import pytest
import torch

import tiny

RATES = {"linear": [0.5, 1, 1, 2 / 3, 1 / 3], "cosine": [0.5, 1, 1, 0.75, 0.25], "constant": [0.5, 1, 1, 1, 1]}
CASES = [("sft", None), ("reward_model", None), ("dpo", None), ("ppo", None), ("grpo", None), ("sft", "constant")]


@pytest.mark.parametrize(("script", "kind"), CASES)
def test_optimiser_is_adamw_with_its_schedule_clip_and_decay(script, kind, seen):
    flags = {"warmup_steps": 2, "weight_decay": 0.5, "max_grad_norm": 0.1}
    flags |= {"lr_scheduler_type": kind} if kind else {}
    kind = kind or ("linear" if script in tiny.RL else "cosine")
    flags |= tiny.length(script, 5, 8) | ({"num_ppo_epochs": 1} if script in tiny.RL else {})
    out = tiny.run(script, learning_rate=0.01, adam_epsilon=1e-3, batch_size=8, **flags)
    assert [row["learning_rate"] for row in out.metrics] == pytest.approx([0.01 * rate for rate in RATES[kind]])
    assert all(row["train/grad_norm"] > 0.11 for row in out.metrics)  # it is logged before clipping
    for name, decay in [("transformer.wte.weight", 0.5), ("transformer.ln_f.weight", 0)]:
        (key,) = (key for key in seen.weights[0] if key.endswith(name))
        p, m, v = seen.weights[0][key].double(), 0, 0
        for t, (rate, grads) in enumerate(zip(RATES[kind], seen.grads, strict=True), 1):
            assert torch.cat([g.flatten() for g in grads.values()]).norm() == pytest.approx(0.1, rel=1e-4)
            m, v = 0.9 * m + 0.1 * grads[key], 0.999 * v + 0.001 * grads[key] ** 2
            p = p - 0.01 * rate * (decay * p + m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-3))
        torch.testing.assert_close(out.weights[name], p.float(), atol=1e-6, rtol=0)


def test_the_seed_fixes_the_run_and_bf16_only_rounds_it(script):
    plain, same, other = (tiny.run(script, seed=seed) for seed in (1, 1, 2))
    rounded = tiny.run(script, seed=1, dtype="bfloat16")
    tiny.assert_same_run(plain, same)
    for run in (other, rounded):
        assert not all(x.equal(run.weights[name]) for name, x in plain.weights.items())
    assert {weight.dtype for weight in rounded.weights.values()} == {torch.float32}


def test_no_tensor_lands_on_the_default_device(script, monkeypatch):
    """With `meta` as the default, a tensor made without a device would fail as it does on a GPU."""
    module, expected = tiny.SCRIPTS[script].module, tiny.run(script)

    def train_under_meta(*args, train=module.train):
        with torch.device("meta"):
            train(*args)

    monkeypatch.setattr(module, "train", train_under_meta)
    assert tiny.repeatable(tiny.run(script).metrics) == tiny.repeatable(expected.metrics)


PUBLISHED = {
    "sft": {"learning_rate": 3e-6, "batch_size": 128},
    "reward_model": {"learning_rate": 3e-6, "batch_size": 64, "center_rewards_coefficient": 0},
    "ppo": {"kl_coef": 0.05, "gamma": 1, "lam": 0.95, "cliprange": 0.2, "cliprange_value": 0.2, "vf_coef": 0.1}
    | {"learning_rate": 3e-6, "batch_size": 512, "num_ppo_epochs": 4, "temperature": 0.7, "response_length": 53},
    "dpo": {"beta": 0.1, "learning_rate": 1e-6, "batch_size": 64},
    "grpo": {"kl_coef": 0.04, "num_ppo_epochs": 1, "group_size": 8, "cliprange": 0.2},
}


def test_the_defaults_are_the_published_ones(script):
    assert vars(tiny.SCRIPTS[script].Args()).items() >= PUBLISHED[script].items()
