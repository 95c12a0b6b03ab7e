"""LoRA, quantised bases, shared layers, bf16 and gradient checkpointing."""

import gc
import shutil

import bitsandbytes
import peft
import pytest
import torch
import transformers

import tiny
from tiny import response_logprobs

WORDS = {"model_name_or_path": tiny.model(kind="words"), "reward_fn": f"{tiny.HOOKS}:a_then_b"}
WITH_REFERENCE = ("dpo", *tiny.RL)
NF4 = [-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0]  # QLoRA's sixteen values
NF4 += [0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1]


def learns(script, **flags):
    if script in tiny.RL:
        flags = {"group_size": 8} | flags if script == "grpo" else flags
        flags = WORDS | {"batch_size": 48, "total_episodes": 48 * 8, "response_length": 4} | flags
        scores = [row["objective/scores"] for row in tiny.run(script, learning_rate=0.01, **flags).metrics]
        return scores[-1] > scores[0] + 0.5
    metrics = tiny.run(script, batch_size=8, max_steps=15, learning_rate=0.01, **flags).metrics
    return metrics[-1]["train/loss"] < 0.9 * metrics[0]["train/loss"]


@pytest.fixture
def modules():
    """The outermost modules that were called: the policy, and the reference and reward model if they are others."""
    found = {}

    def note(module, _):
        if type(module).__name__.endswith(("Policy", "RewardModel", "PairScorer")):
            found[module] = None

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield found


@pytest.mark.parametrize(
    ("dtype", "stored", "computed"),
    [("bfloat16", torch.float32, torch.bfloat16), ("bfloat16-pure", torch.bfloat16, torch.bfloat16)],
)
def test_both_bf16_modes_learn(script, dtype, stored, computed, seen):
    products = set()

    def note(layer, inputs, output):
        if isinstance(layer, transformers.Conv1D) and output.requires_grad:
            products.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(note):
        assert learns(script, dtype=dtype)
    assert {p.dtype for p in seen.weights[0].values()} == {stored} and products == {computed}


@pytest.mark.parametrize("script", tiny.RL)
def test_bf16_logs_its_gap_between_sampling_and_training(script):
    assert 0 < tiny.run(script, dtype="bfloat16-pure").metrics[0]["policy/logprob_gap"] < 0.1


@pytest.mark.parametrize(
    ("script", "mode"),
    [(s, "lora") for s in tiny.SCRIPTS] + [(s, x) for s in WITH_REFERENCE for x in ("full", "other")],
)
def test_frozen_layers_are_in_bf16_under_autocast(script, mode, modules):
    flags = {"lora": {"use_peft": True}, "full": {}, "other": {"ref_model_path": tiny.model("llama", seed=1)}}[mode]
    flags |= {"reward_model_path": tiny.model("bert", "encoder", 1)} if script in tiny.RL else {}
    tiny.run(script, model_name_or_path=tiny.model("llama"), dtype="bfloat16", **flags, **tiny.length(script, 1))
    layers = [
        x for root in modules for name, x in root.named_modules() if ".layer" in name and isinstance(x, torch.nn.Linear)
    ]
    assert {(x.weight.requires_grad, x.weight.dtype) for x in layers} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }


@pytest.mark.parametrize("use_peft", [False, True])
def test_a_reference_in_bf16_still_equals_the_first_policy(use_peft):
    first = tiny.run("dpo", model_name_or_path=tiny.model("llama"), dtype="bfloat16", use_peft=use_peft).metrics[0]
    assert first["train/chosen_reward"] == first["train/rejected_reward"] == 0


@pytest.mark.parametrize("script", ["sft", "reward_model"])
def test_the_checkpoints_dtype_is_not_inherited(script, tmp_path):
    tiny.load(tiny.model()).half().save_pretrained(tmp_path)
    out = tiny.run(script, model_name_or_path=str(tmp_path), tokenizer_name=tiny.model(), dtype=None)
    assert {x.dtype for x in out.weights.values()} == {torch.float32}


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_quantised_bases_learn_and_save_unquantised(script, bits, seen, modules):
    folder = tiny.model("llama", "words" if script in tiny.RL else "bytes", hidden_size=64, intermediate_size=64)
    assert learns(script, model_name_or_path=folder, use_peft=True, **{bits: True})
    assert any(p.dtype in (torch.uint8, torch.int8) for root in modules for p in root.parameters())
    assert {x.dtype for x in tiny.result(seen.runs[0].args.output_dir).weights.values()} == {torch.float32}


@pytest.mark.parametrize("script", ["sft", "reward_model"])
def test_four_bit_weights_are_the_nearest_nf4_values(script, modules):
    folder = tiny.model("llama", hidden_size=64, intermediate_size=64)
    tiny.run(script, model_name_or_path=folder, use_peft=True, load_in_4bit=True, **tiny.length(script, 1))
    (model,) = modules
    (stored,) = (p for name, p in model.named_parameters() if name.endswith("0.mlp.up_proj.base_layer.weight"))
    exact = tiny.load(folder).model.layers[0].mlp.up_proj.weight  # each row is one block of 64, with a scale of its own
    scales, levels = exact.abs().amax(1, keepdim=True), torch.tensor(NF4)
    nearest = levels[((exact / scales)[..., None] - levels).abs().argmin(2)] * scales
    errors = bitsandbytes.functional.dequantize_4bit(stored.data, stored.quant_state).cpu() - nearest
    assert errors.abs().mean() < 1e-3  # with FP4 it is over 0.01


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_lora_saves_a_merged_model_and_an_adapter_that_agree(family, seen, modules):
    base, ids = tiny.model(family), torch.tensor([[5, 6, 7]])
    out = tiny.run("sft", model_name_or_path=base, use_peft=True, learning_rate=0.05)
    assert len(seen.weights[0]) == 2 * 2 * {"gpt2": 4, "llama": 7}[family]  # A and B for each linear layer
    (policy,) = modules
    expected = policy.lm.cpu()(ids).logits
    for model in (tiny.load(out.folder), peft.PeftModel.from_pretrained(tiny.load(base), out.folder / "adapter")):
        torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=0)
    assert not torch.allclose(tiny.load(base)(ids).logits, expected, atol=0.01)


@pytest.mark.parametrize(("family", "kind"), [("llama", "bytes"), ("bert", "encoder")])
def test_lora_reward_model_scores_alike_after_reloading(family, kind):
    flags = {"use_peft": True, "eval_samples": 1, "learning_rate": 0.05, "normalize_on": "none"}
    out = tiny.run("reward_model", model_name_or_path=tiny.model(family, kind), **flags)
    words = transformers.AutoTokenizer.from_pretrained(out.folder)
    ids = words(out.samples[0]["chosen"], add_special_tokens=False, return_tensors="pt")
    score = tiny.load(out.folder, classifier=True)(**ids).logits.item()
    assert score == pytest.approx(out.samples[0]["chosen_score"], abs=1e-4)


def assert_reference_is(lm, rollout):
    ids, start = rollout.texts[0]
    expected = response_logprobs(lm, ids[:start], ids[start:], 0.7)
    torch.testing.assert_close(rollout.ref_logprobs[0, : len(expected)].cpu(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("use_peft", [False, True])
def test_a_policy_that_starts_from_an_adapter_is_its_own_reference(use_peft, seen):
    tuned = tiny.run("sft", use_peft=True, learning_rate=0.05).folder
    adapter = {"model_name_or_path": str(tuned / "adapter"), "use_peft": use_peft}
    out = tiny.run("ppo", **adapter, learning_rate=0.01)
    assert abs(out.metrics[0]["objective/kl"]) < 1e-4 < abs(out.metrics[1]["objective/kl"])
    assert_reference_is(tiny.load(tuned), seen.rollouts[1])
    if not use_peft:
        merged = tiny.run("ppo", model_name_or_path=str(tuned), learning_rate=0.01)
        torch.testing.assert_close(out.weights, merged.weights, atol=1e-4, rtol=0)
    still = tiny.run("ppo", **adapter, learning_rate=0)
    torch.testing.assert_close(still.weights, tiny.result(tuned).weights)


def stored_numbers():
    gc.collect()
    return sum({x.data_ptr(): x.numel() for x in gc.get_objects() if type(x) is torch.nn.Parameter}.values())


@pytest.mark.parametrize(
    ("script", "mode", "copies"),
    [(script, {}, 2) for script in WITH_REFERENCE]
    + [(script, {"use_peft": True, "lora_r": 1}, 1.04) for script in WITH_REFERENCE]
    + [("ppo", {"num_shared_layers": 1}, 1.26)],
)
def test_frozen_weights_are_stored_once(script, mode, copies, monkeypatch):
    module, size, during = tiny.SCRIPTS[script], tiny.load(tiny.model()).num_parameters(), []
    monkeypatch.setattr(module.module, "train", lambda *_: during.append(stored_numbers()))
    before = stored_numbers()
    module.main(module.Args(**tiny.flags(script, **mode)))
    assert (during[0] - before) / size == pytest.approx(copies, abs=0.02)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox"])
def test_shared_layers_stay_frozen_and_the_reference_stays_put(family, seen):
    folder = tiny.model(family)
    out, start = tiny.run("ppo", model_name_or_path=folder, num_shared_layers=1, learning_rate=0.01), tiny.load(folder)
    after = tiny.load(out.folder).state_dict()
    for name, x in start.state_dict().items():
        head = name.startswith("lm_head") and family == "gpt2"
        assert x.equal(after[name]) == (head or any(part in name for part in (".0.", "wte", "wpe", "embed_in"))), name
    assert_reference_is(start, seen.rollouts[1])


@pytest.mark.parametrize(
    ("script", "family"), [*((s, "llama") for s in tiny.SCRIPTS), ("reward_model", "gemma2"), ("ppo", "gemma2")]
)
def test_checkpointing_saves_memory_and_leaves_dropout_off(script, family):
    outs, kept = [], [0, 0]
    for on in (False, True):

        def count(x, on=on):
            kept[on] += x.numel()
            return x

        with torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
            folder = tiny.model(family, attention_dropout=0.5 * on)  # the same weights
            outs.append(tiny.run(script, model_name_or_path=folder, gradient_checkpointing=on))
    torch.testing.assert_close(outs[0].weights, outs[1].weights)
    assert kept[1] < 0.6 * kept[0]


@pytest.mark.parametrize(
    "mode",
    [
        {"use_peft": True, "dtype": "bfloat16", "gradient_checkpointing": True},
        {"use_peft": True, "dtype": "bfloat16-pure", "value_model_path": tiny.model("gpt2", "words", 1)},
        {"use_peft": True, "dtype": "bfloat16", "load_in_4bit": True, "gradient_checkpointing": True},
        {"num_shared_layers": 1, "dtype": "bfloat16", "gradient_checkpointing": True},
    ],
    ids=["lora-autocast", "lora-pure-critic", "qlora", "shared-autocast"],
)
def test_modes_combine(mode):
    assert learns("ppo", **mode, reward_model_path=tiny.model("bert", "encoder", 1, score_std=10.0))


def test_an_adapter_cannot_be_merged_into_quantised_weights(tmp_path):
    shutil.copytree(tiny.run("sft", use_peft=True).folder / "adapter", tmp_path / "adapter")
    with tiny.refused(tmp_path / "adapter"):
        tiny.run("sft", model_name_or_path=str(tmp_path / "adapter"), use_peft=True, load_in_4bit=True)
