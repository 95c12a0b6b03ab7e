"""Mixtures of experts, models that can see, and families that transformers has no fitting class for."""

from functools import cache

import peft
import pytest
import torch
import transformers

import resuming
import tiny

TEXT = tiny.SIZES | tiny.MODERN | {"vocab_size": len(tiny.tokenizer()), "initializer_range": 0.2}
TEXT |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": tiny.tokenizer().eos_token_id}
EYES = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
ROUTED = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
SETTINGS = {
    "qwen3_moe": TEXT | ROUTED,
    "qwen3_5_moe_text": TEXT | ROUTED | {"shared_expert_intermediate_size": 8, "layer_types": ["full_attention"] * 2},
    "gpt_oss": TEXT | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "gemma4": {
        "text_config": TEXT | tiny.FAMILIES["gemma4_text"] | {"pad_token_id": 0},
        "vision_config": EYES | {"num_key_value_heads": 2, "position_embedding_size": 4},
    },
    "mistral3": {
        "text_config": TEXT | {"model_type": "ministral3"},
        "vision_config": EYES | {"model_type": "pixtral"},
        "image_token_index": 999,
    },
    "qwen3_vl": {
        "text_config": TEXT | SECTIONS,
        "vision_config": {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16},
    },
    "llava": {"text_config": TEXT | {"model_type": "llama"}, "vision_config": EYES | {"model_type": "pixtral"}},
}
IDS = torch.tensor([[5, 6, 7]])


def auto(family):
    can_see = "vision_config" in SETTINGS[family]
    return transformers.AutoModelForImageTextToText if can_see else transformers.AutoModelForCausalLM


@cache
def built(family):
    folder = tiny.new_folder()
    torch.manual_seed(0)
    auto(family).from_config(transformers.AutoConfig.for_model(family, **SETTINGS[family])).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def lora(family, targets):
    return {"model_name_or_path": built(family), "use_peft": True, "lora_target_modules": targets}


def changed(family, out):
    before, after = (auto(family).from_pretrained(x).state_dict() for x in (built(family), out.folder))
    return {name for name in before if not before[name].equal(after[name])}


def assert_the_adapter_gives_the_saved_model(family, out):
    adapted = peft.PeftModel.from_pretrained(auto(family).from_pretrained(built(family)), out.folder / "adapter")
    expected = auto(family).from_pretrained(out.folder)(IDS).logits
    torch.testing.assert_close(adapted(input_ids=IDS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "targets"),
    [("qwen3_moe", ("q_proj", "gate_proj", "up_proj", "down_proj"))]
    + [(family, ("q_proj", "gate_up_proj", "down_proj")) for family in ("qwen3_moe", "qwen3_5_moe_text", "gpt_oss")]
    + [("gpt_oss", ("gate_up_proj", "down_proj"))],
)
def test_experts_that_are_named_are_trained(family, targets, capsys):
    out = tiny.run("dpo", learning_rate=0.02, **lora(family, targets))
    experts = {f"model.layers.{i}.mlp.experts.{name}" for i in (0, 1) for name in ("gate_up_proj", "down_proj")}
    assert experts <= changed(family, out)
    assert "frozen" not in capsys.readouterr().out
    assert out.metrics[1]["train/chosen_reward"] != 0  # so the reference is without the experts' adapters
    assert_the_adapter_gives_the_saved_model(family, out)
    again = tiny.run("sft", model_name_or_path=str(out.folder / "adapter"), learning_rate=0)
    torch.testing.assert_close(again.weights, out.weights)


def test_a_run_that_trains_experts_resumes():
    flags = resuming.extendable("sft", **lora("gpt_oss", ("q_proj", "gate_up_proj", "down_proj")))
    resumed = resuming.resume("sft", tiny.run("sft", **flags).folder, max_steps=3)
    torch.testing.assert_close(resumed.weights, resuming.undisturbed("sft", flags, max_steps=3).weights, atol=0, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text", "gpt_oss"])
def test_the_start_says_so_exactly_if_the_experts_stay_frozen(family, capsys):
    out = tiny.run("sft", **lora(family, ("all-linear",)))
    are_frozen = not any(".experts." in name for name in changed(family, out))
    assert are_frozen == (family != "qwen3_moe")
    assert capsys.readouterr().out.count("experts stay frozen") == are_frozen


def test_a_misspelt_name_beside_the_experts_is_refused():
    with tiny.refused("q_porj"):
        tiny.run("sft", **lora("qwen3_moe", ("q_porj", "v_proj", "gate_proj", "up_proj")))


def test_named_targets_on_gemma_4_train_its_language_model():
    out = tiny.run("sft", **lora("gemma4", ("q_proj", "v_proj")))
    expected = {f"model.language_model.layers.{i}.self_attn.{x}_proj.weight" for i in (0, 1) for x in "qv"}
    assert changed("gemma4", out) == expected
    assert_the_adapter_gives_the_saved_model("gemma4", out)


@pytest.mark.parametrize("family", ["mistral3", "qwen3_vl"])
def test_a_model_without_a_class_for_text_alone_has_the_loss_of_plain_transformers(family):
    out = tiny.run("sft", [{"text": "abc"}], model_name_or_path=built(family))
    ids = torch.tensor([tiny.tokenizer().encode("abc<eos>")])
    before, after = (auto(family).from_pretrained(x)(ids, labels=ids).loss.item() for x in (built(family), out.folder))
    assert out.metrics[0]["train/loss"] == pytest.approx(before, abs=1e-5) and after < before


@pytest.mark.parametrize("family", ["mistral3", "qwen3_vl"])
@pytest.mark.parametrize(("script", "use_peft"), [("dpo", True), ("ppo", False), ("grpo", True)])
def test_such_a_model_trains_its_text_layers_with_every_method(script, use_peft, family):
    out = tiny.run(script, model_name_or_path=built(family), use_peft=use_peft)
    assert "model.language_model.layers.0.mlp.up_proj.weight" in changed(family, out)
    if script in tiny.RL:
        assert out.metrics[0]["policy/logprob_gap"] < 1e-4


@pytest.mark.parametrize(
    ("script", "flag", "family"),
    [
        ("reward_model", "model_name_or_path", "gemma4"),
        ("ppo", "reward_model_path", "gemma4"),
        ("sft", "model_name_or_path", "llava"),
    ],
)
def test_an_unsupported_family_is_named_without_a_list_of_classes(script, flag, family):
    with tiny.refused(family, "not supported") as refusal:
        tiny.run(script, **{flag: built(family)})
    assert "Config" not in str(refusal.value)
