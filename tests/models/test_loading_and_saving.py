"""How models are found, loaded and saved."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import peft
import pytest
import safetensors.torch
import torch
import transformers

import tiny


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_attn_implementation_decides_what_runs(script, attention, monkeypatch):
    calls, fused = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or fused(*a, **k)
    )
    tiny.run(script, attn_implementation=attention)
    assert bool(calls) == (attention == "sdpa")


def test_model_revision_picks_the_weights(script):
    """The Hub's cache is filled by hand with two revisions."""
    repository = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--me--{script}")
    (repository / "refs").mkdir(parents=True)
    for seed, name in enumerate(["main", "v2"]):
        (repository / "refs" / name).write_text(str(seed) * 40)
        shutil.copytree(tiny.model(seed=seed), repository / "snapshots" / (str(seed) * 40))
    out = tiny.run(script, model_name_or_path=f"me/{script}", model_revision="v2", learning_rate=0, use_peft=True)
    name = "transformer.h.0.mlp.c_fc.weight"
    assert out.weights[name].equal(tiny.load(tiny.model(seed=1)).state_dict()[name])
    assert json.loads((out.folder / "adapter/adapter_config.json").read_text())["revision"] == "v2"


REMOTE = """
import transformers
class Config(transformers.GPT2Config):
    model_type = "mine"
class Generator(transformers.GPT2LMHeadModel):
    config_class = Config
class Classifier(transformers.GPT2ForSequenceClassification):
    config_class = Config
"""


def test_a_models_own_code_runs_only_if_it_is_trusted(script, tmp_path):
    folder = shutil.copytree(tiny.model(), tmp_path / script)
    (folder / "mine.py").write_text(REMOTE + f"# for {script}")
    classes = {"AutoConfig": "Config", "AutoModelForCausalLM": "Generator"}
    classes["AutoModelForSequenceClassification"] = "Classifier"
    changes = {"model_type": "mine", "auto_map": {auto: f"mine.{name}" for auto, name in classes.items()}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    flags = tiny.flags(script, model_name_or_path=str(folder))
    assert tiny.exit_codes(tiny.start(script, flags)) == [1]  # in a process of its own, which forgets the classes
    assert tiny.exit_codes(tiny.start(script, flags | {"trust_remote_code": True})) == [0]
    assert Path(flags["output_dir"], "mine.py").exists()


def test_lora_alpha_and_target_modules_shape_the_change(script):
    base = tiny.model("llama")
    flags = {"use_peft": True, "lora_r": 2, "lora_alpha": 10, "lora_target_modules": ("v_proj",), "learning_rate": 0.05}
    out = tiny.run(script, model_name_or_path=base, **flags)
    adapter = safetensors.torch.load_file(out.folder / "adapter/adapter_model.safetensors")
    for name, before in tiny.load(base).model.layers.state_dict(prefix="model.layers.").items():
        change = torch.zeros_like(before)
        if "v_proj" in name:
            a, b = (adapter[f"base_model.model.{name.removesuffix('weight')}lora_{x}.weight"] for x in "AB")
            change = 10 / 2 * b @ a
            assert change.any()
        torch.testing.assert_close(out.weights[name], before + change)


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_lora_on_a_tied_matrix_is_refused(target):
    tied = tiny.model("llama", tie_word_embeddings=True)
    flags = {"use_peft": True, "lora_target_modules": ("v_proj", target)}
    with tiny.refused():
        tiny.run("sft", model_name_or_path=tied, **flags)
    assert tiny.run("sft", model_name_or_path=tiny.model("llama"), **flags).weights  # so the tie was the cause


def test_a_model_that_is_stored_quantised_is_refused_before_training(tmp_path, seen):
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    folder = tiny.model("llama", hidden_size=64, intermediate_size=64)
    tiny.load(folder, quantization_config=bits, device_map="cpu").save_pretrained(tmp_path)
    with tiny.refused(tmp_path):
        tiny.run("sft", model_name_or_path=str(tmp_path), tokenizer_name=folder, use_peft=True, load_in_4bit=True)
    assert not seen.runs


def test_a_critic_may_be_stored_quantised_as_it_is_never_saved(tmp_path):
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    folder = tiny.model("llama", labels=1, hidden_size=64, intermediate_size=64)
    tiny.load(folder, classifier=True, quantization_config=bits, device_map="cpu").save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert tiny.run("ppo", value_model_path=str(tmp_path), use_peft=True).metrics[-1]["loss/value_avg"] > 0


@pytest.mark.parametrize("script", ["sft", "ppo", "dpo", "grpo"])
@pytest.mark.parametrize("do_sample", [{"do_sample": True}, {"do_sample": False}, {}], ids=["on", "off", "not given"])
def test_the_saved_model_keeps_its_publishers_sampling_settings(script, do_sample, tmp_path):
    folder = shutil.copytree(tiny.model(kind="chat"), tmp_path / "model")
    settings = do_sample | {"temperature": 0.6, "top_p": 0.9}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    saved = tiny.load(tiny.run(script, model_name_or_path=str(folder)).folder).generation_config
    assert {name: getattr(saved, name) for name in settings} == settings
    assert tiny.tokenizer("chat").convert_ids_to_tokens(saved.eos_token_id) == ["<eos>", "<end>"]


@pytest.mark.parametrize("path", ["runs/absent", "runs/of/absent", "absent"])
@pytest.mark.parametrize("flag", ["model_name_or_path", "tokenizer_name", "ref_model_path", "reward_model_path"])
def test_a_missing_folder_is_not_blamed_on_the_connection(flag, path):
    with tiny.refused(path, "no such folder", "Hub") as refusal:
        tiny.run("grpo", **{flag: path})
    assert "connect" not in str(refusal.value)


def test_a_folder_without_weights_is_not_called_missing(tmp_path):
    shutil.copytree(tiny.model(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with tiny.refused("model.safetensors"):
        tiny.run("sft", model_name_or_path=str(tmp_path / "model"))


def test_the_sentencepiece_file_is_saved_with_the_model(script, tmp_path):
    folder = shutil.copytree(tiny.model(), tmp_path / "model")
    (folder / "tokenizer.model").write_bytes(b"pieces")  # transformers reads tokenizer.json instead
    assert (tiny.run(script, model_name_or_path=str(folder)).folder / "tokenizer.model").read_bytes() == b"pieces"


@pytest.mark.parametrize("use_peft", [False, True])
def test_both_saved_configs_stop_at_the_end_of_a_turn(use_peft):
    out = tiny.run("sft", model_name_or_path=tiny.model(kind="chat"), use_peft=use_peft)
    stops = tiny.tokenizer("chat").convert_tokens_to_ids(["<eos>", "<end>"])
    for name in ("config.json", "generation_config.json"):
        assert json.loads((out.folder / name).read_text())["eos_token_id"] == stops


def test_a_token_without_an_embedding_is_refused(script, tmp_path):
    words = transformers.AutoTokenizer.from_pretrained(tiny.model())
    words.add_tokens(["<calc>"])
    words.save_pretrained(tmp_path)
    with tiny.refused("embedding", "--tokenizer_name"):
        tiny.run(script, [tiny.ROWS[script][0] | {"prompt": "a<calc>"}], tokenizer_name=str(tmp_path))


@pytest.mark.parametrize("script", tiny.RL)
def test_a_model_that_samples_from_other_log_probs_than_it_trains_is_refused(script, monkeypatch):
    """This model forgets all but the newest token when it samples, as one with a cache of an unknown kind would."""
    forward = transformers.GPT2Model.forward

    def forgetful(model, input_ids, use_cache=None, **inputs):
        return forward(model, input_ids[:, -1:] if use_cache else input_ids, use_cache=False)

    monkeypatch.setattr(transformers.GPT2Model, "forward", forgetful)
    with tiny.refused("sampling", "training"):
        tiny.run(script)


@pytest.mark.parametrize("script", ["sft", "ppo", "dpo", "grpo"])
def test_an_adapter_from_elsewhere_is_merged_on_loading(script, tmp_path):
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny.load(tiny.model("llama")), config)
    adapted.save_pretrained(tmp_path)
    out = tiny.run(script, model_name_or_path=str(tmp_path), learning_rate=0)
    torch.testing.assert_close(out.weights, adapted.merge_and_unload().state_dict())


def test_an_adapter_on_an_adapter_holds_both_trainings():
    first = tiny.run("sft", use_peft=True, learning_rate=0.05).folder / "adapter"
    second = tiny.run("sft", model_name_or_path=str(first), use_peft=True, learning_rate=0.05)
    again = tiny.run("sft", model_name_or_path=str(second.folder / "adapter"), learning_rate=0)
    torch.testing.assert_close(again.weights, second.weights)


@pytest.mark.parametrize("script", ["sft", "ppo", "dpo", "grpo"])
@pytest.mark.parametrize("family", ["gpt2", "llama"], ids=["tied head", "own head"])
def test_a_reward_model_is_refused_as_the_policy(script, family):
    folder = tiny.model(family, labels=1)
    with tiny.refused(folder, "language model"):
        tiny.run(script, model_name_or_path=folder)
