"""Which modules a LoRA run adapts, how it loads its models, and what it has saved by then."""

import shutil
from collections import Counter
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import safetensors.torch
import torch
import transformers

import tiny

ADAPTER = "adapter/adapter_model.safetensors"


@pytest.fixture
def after_each_load(monkeypatch):
    """Takes a function, which gets the keywords and the result of each `from_pretrained` of a model."""
    load = transformers.PreTrainedModel.from_pretrained.__func__

    def watch(look):
        def watched(cls, *args, **options):
            result = load(cls, *args, **options)
            look(SimpleNamespace(options=options, model=result[0] if options.get("output_loading_info") else result))
            return result

        monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(watched))

    return watch


def test_all_linear_names_the_default(script):
    named = tiny.run(script, use_peft=True, lora_target_modules=("all-linear",))
    tiny.assert_same_run(named, tiny.run(script, use_peft=True))


def test_a_misspelt_module_beside_a_right_one_is_refused(script):
    with tiny.refused("--lora_target_modules", "c_porj"):
        tiny.run(script, use_peft=True, lora_target_modules=("c_attn", "c_porj"))


def test_no_model_is_loaded_with_hub_kernels(script, after_each_load):
    """transformers would turn them on for a model on a GPU, and some have no backward pass."""
    others = {"ref_model_path": tiny.model(seed=1)} if script in ("dpo", *tiny.RL) else {}
    others |= {"reward_model_path": tiny.model(labels=1)} if script in tiny.RL else {}
    others |= {"value_model_path": tiny.model(labels=1, seed=1)} if script == "ppo" else {}
    given = []
    after_each_load(lambda load: given.append(load.options.get("use_kernels")))
    tiny.run(script, use_peft=True, **others)
    assert len(given) > len(others) and set(given) == {False}


def test_the_trained_adapter_is_on_disk_before_a_second_model_is_loaded(script, after_each_load, seen):
    flags, on_disk = tiny.flags(script, use_peft=True), []
    path = Path(flags["output_dir"], ADAPTER)

    def look(_):
        if seen.weights:  # training has begun
            on_disk.append(path.exists() and path.read_bytes())

    after_each_load(look)
    tiny.run(script, **flags)
    assert all(data == path.read_bytes() for data in on_disk)
    assert any(x.any() for name, x in safetensors.torch.load_file(path).items() if "lora_B" in name)


@cache
def stored_in_bf16():
    folder = tiny.new_folder()
    tiny.load(tiny.model("llama"), dtype=torch.bfloat16).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def main_dtype(tensors):
    sizes = Counter()
    for x in tensors:
        sizes[x.dtype] += x.numel()
    return max(sizes, key=sizes.get)


@pytest.mark.parametrize("dtype", ["bfloat16", "bfloat16-pure"])
def test_lora_trains_on_bf16_weights_and_saves_the_whole_of_a_small_update(script, dtype, after_each_load):
    base, loaded = stored_in_bf16(), []
    after_each_load(lambda load: loaded.append(main_dtype(load.model.parameters())))
    flags = {"use_peft": True, "lora_r": 4, "lora_alpha": 8, "dtype": dtype, "learning_rate": 1e-4}
    out = tiny.run(script, model_name_or_path=str(base), **flags)
    assert loaded[0] == torch.bfloat16

    stored, adapter = (safetensors.torch.load_file(x) for x in (base / "model.safetensors", out.folder / ADAPTER))
    errors, updates = [], []
    for key in (key for key in adapter if "lora_A" in key):
        name = key.removeprefix("base_model.model.").replace(".lora_A", "")
        updates.append((2 * adapter[key.replace("lora_A", "lora_B")].double() @ adapter[key].double()).flatten())
        errors.append((out.weights[name].double() - stored[name].double()).flatten() - updates[-1])
    assert torch.cat(errors).norm() < 0.001 * torch.cat(updates).norm()
    assert tiny.load(out.folder, classifier=script == "reward_model").dtype == torch.float32


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_four_bit_run_saves_the_model_that_it_evaluated(family):
    base, rows = tiny.model(family, hidden_size=64), [{"text": "the quick brown fox"}]
    flags = {"use_peft": True, "dataset_eval_split": "train", "eval_samples": 1, "load_in_4bit": True}
    out = tiny.run("sft", rows, model_name_or_path=base, **flags)
    ids, saved = torch.tensor([tiny.tokenizer().encode("the quick brown fox<eos>")]), tiny.load(out.folder)
    assert saved(ids, labels=ids).loss.item() == pytest.approx(out.metrics[-1]["eval/loss"], abs=1e-4)


def test_an_int8_run_saves_the_int8_values_that_it_trained_on():
    base, name = tiny.model("llama", hidden_size=64), "model.layers.0.mlp.up_proj.weight"
    out = tiny.run("sft", model_name_or_path=base, use_peft=True, load_in_8bit=True, learning_rate=0)
    exact = tiny.load(base).get_parameter(name)
    unit = exact.abs().amax(1, keepdim=True) / 127
    from_rounded, from_exact = ((out.weights[name] - x).abs().mean() for x in ((exact / unit).round() * unit, exact))
    assert from_rounded < 0.1 * from_exact


def first_adapter(**flags):
    base = tiny.model("llama", hidden_size=64)
    return tiny.run("sft", model_name_or_path=base, use_peft=True, learning_rate=0.02, **flags).folder / "adapter"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("script", ["dpo", "reward_model"])
def test_an_adapter_on_an_adapter_loads_elsewhere(script, dtype, capsys):
    out = tiny.run(script, model_name_or_path=str(first_adapter(dtype=dtype)), use_peft=True, dtype=dtype)
    ids, is_classifier = torch.tensor([[5, 6, 7]]), script == "reward_model"
    auto = peft.AutoPeftModelForSequenceClassification if is_classifier else peft.AutoPeftModelForCausalLM
    options = {"num_labels": 1} if is_classifier else {}
    expected = tiny.load(out.folder, is_classifier)(ids).logits
    for kind in [auto] if is_classifier else [auto, transformers.AutoModelForCausalLM]:
        model = kind.from_pretrained(str(out.folder / "adapter"), **options)
        torch.testing.assert_close(model(input_ids=ids).logits, expected, atol=1e-4, rtol=0)
    assert "misread" not in capsys.readouterr().out


@pytest.mark.parametrize("beside", ["nothing", "the untrained model", "a model on quantised weights"])
def test_the_start_says_when_no_merged_model_can_be_the_base_of_a_second_adapter(beside):
    adapter = first_adapter(load_in_4bit="quantised" in beside)
    if "quantised" not in beside:
        adapter = shutil.copytree(adapter, tiny.new_folder() / "adapter")
    if "untrained" in beside:
        shutil.copytree(tiny.model("llama", hidden_size=64), adapter.parent, dirs_exist_ok=True)
    assert "No merged model" in tiny.start_up("sft", model_name_or_path=str(adapter), use_peft=True).text
