"""Two processes over gloo end where one does."""

import os
import sys
from functools import partial

import pytest
import safetensors.torch
import torch

import rlhf_run
import tiny

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two processes need two GPUs, or none")
JUDGE = {"reward_model_path": tiny.model("bert", "encoder", 1)}
CRITIC = JUDGE | {"value_model_path": tiny.model("gpt2", "words", 1)}
FSDP, LORA = {"fsdp": True}, {"use_peft": True}


def batch_size(script):
    return 6 if script == "grpo" else 7  # three groups, or seven rows: neither splits evenly


def uneven(script, steps=2, **changes):
    """Micro-batches of few rows. Where there are epochs, the second batch has one row, so one process has none."""
    flags = {"micro_batch_tokens": 40, "eval_samples": 3, "max_grad_norm": 0.5, "adam_epsilon": 1e-3}
    flags |= {"eval_dataset_name": tiny.write_rows(tiny.ROWS[script]), "lr_scheduler_type": "constant"}
    flags |= {"model_name_or_path": tiny.model(kind="words"), "num_mini_batches": 2} if script in tiny.RL else {}
    if script == "sft":  # a short context, since an evaluation writes until that is full
        flags |= {"model_name_or_path": tiny.model(kind="words", max_position_embeddings=14), "micro_batch_tokens": 14}
    flags |= {"batch_size": batch_size(script), "learning_rate": 3e-3} | tiny.length(script, steps, batch_size(script))
    return tiny.flags(script, **flags | changes)


def on_one_process(script, flags, **changes):
    return tiny.run(script, **flags | {"output_dir": str(tiny.new_folder()), "fsdp": False} | changes)


def assert_close_to_one_process(script, flags, **changes):
    two, one = tiny.result(flags["output_dir"]), on_one_process(script, flags, **changes)
    torch.testing.assert_close(two.weights, one.weights, atol=1e-5, rtol=0)
    assert [row.get("response") for row in two.samples] == [row.get("response") for row in one.samples]
    for a, b in zip(tiny.repeatable(two.metrics), tiny.repeatable(one.metrics), strict=True):
        assert a == pytest.approx(b, abs=1e-3, rel=1e-4)


@pytest.mark.parametrize(
    "mode",
    [{}, FSDP, LORA, FSDP | LORA | {"gradient_checkpointing": True}],
    ids=["copies", "fsdp", "copies-lora", "fsdp-lora-checkpointing"],
)
def test_two_processes_end_with_the_weights_of_one(script, mode):
    flags = uneven(script, **mode)
    assert tiny.exit_codes(tiny.start(script, flags, processes=2)) == [0, 0]
    assert_close_to_one_process(script, flags)


OTHER_MODELS = {
    "critic-shared-layers": ("ppo", CRITIC | {"num_shared_layers": 1}),
    "critic-fsdp": ("ppo", CRITIC | FSDP),
    "critic-fsdp-lora": ("ppo", CRITIC | FSDP | LORA),
    "judge": ("grpo", JUDGE),
    "judge-reference-fsdp": ("grpo", JUDGE | FSDP | {"ref_model_path": tiny.model(kind="words", seed=1)}),
    "reference-fsdp-lora": ("dpo", FSDP | LORA | {"ref_model_path": tiny.model(seed=1)}),
    "encoder-fsdp": ("reward_model", FSDP | {"model_name_or_path": tiny.model("bert", "encoder")}),
    "unfused-head-fsdp": (
        "sft",
        FSDP | {"model_name_or_path": tiny.model("granite", "words", max_position_embeddings=14)},
    ),
}


@pytest.mark.parametrize(("script", "mode"), OTHER_MODELS.values(), ids=OTHER_MODELS)
def test_two_processes_with_critics_reward_models_and_references(script, mode):
    flags = uneven(script, **mode)
    assert tiny.exit_codes(tiny.start(script, flags, processes=2)) == [0, 0]
    assert_close_to_one_process(script, flags)


@pytest.mark.parametrize("script", ["reward_model", "ppo"])
def test_a_checkpoint_moves_from_one_process_to_two_shards_and_back(script):
    flags = uneven(script, steps=1, eval_steps=1, resume=True)
    tiny.run(script, **flags)
    sharded = flags | FSDP | tiny.length(script, 2, batch_size(script))
    assert tiny.exit_codes(tiny.start(script, sharded, processes=2)) == [0, 0]
    flags |= tiny.length(script, 3, batch_size(script))
    tiny.run(script, **flags)
    assert_close_to_one_process(script, flags)


@pytest.fixture(scope="module")
def stops_only_after_a():
    lines = [{"prompt": "a", "completion": "<eos>"}, {"prompt": "b", "completion": " c" * 30}]
    flags = {"model_name_or_path": tiny.model(kind="words"), "max_steps": 60, "learning_rate": 0.03, "max_length": 20}
    return str(tiny.run("sft", lines, **flags).folder)


@pytest.mark.parametrize(("script", "size", "fsdp"), [("ppo", 2, True), ("grpo", 4, True), ("grpo", 4, False)])
def test_one_process_stops_at_once_and_the_other_never(script, size, fsdp, stops_only_after_a):
    flags = {"model_name_or_path": stops_only_after_a, "batch_size": size, "temperature": 0.1, "response_length": 12}
    flags = tiny.flags(script, [{"prompt": "a"}, {"prompt": "b"}], **flags, fsdp=fsdp, adam_epsilon=1e-2)
    assert tiny.exit_codes(tiny.start(script, flags, processes=2)) == [0, 0]
    assert tiny.result(flags["output_dir"]).metrics[0]["objective/response_length"] == (1 + 12) / 2
    assert_close_to_one_process(script, flags)


def test_a_refusal_in_the_first_process_ends_both():
    assert tiny.exit_codes(tiny.start("ppo", tiny.flags("ppo", reward_fn=f"{tiny.HOOKS}:nan"), processes=2)) == [1, 0]


def print_into(folder):
    sys.stdout = sys.stderr = (folder / os.environ["RANK"]).open("w")


def test_only_the_first_process_prints(tmp_path):
    flags = uneven("ppo")
    assert tiny.exit_codes(tiny.start("ppo", flags, processes=2, prepare=partial(print_into, tmp_path))) == [0, 0]
    assert flags["output_dir"] in (tmp_path / "0").read_text() and (tmp_path / "1").read_text() == ""


def require_no_casts_of_whole_layers():
    """Autocast keeps its cast of an fp32 weight until the pass ends, long after FSDP has freed that weight."""

    def check(layer, inputs):
        if type(layer).__name__ == "Conv1D" and torch.is_grad_enabled():
            assert layer.weight.dtype == torch.bfloat16

    torch.nn.modules.module.register_module_forward_pre_hook(check)


def assert_same_update_but_for_bf16(script, flags):
    """Rounding differs with the shapes of micro-batches, so the bound is a share of how far the weights have moved."""
    two, one = tiny.result(flags["output_dir"]), on_one_process(script, flags)
    start = on_one_process(script, flags, learning_rate=0)
    two, one, start = (torch.cat([x.flatten() for _, x in sorted(run.weights.items())]) for run in (two, one, start))
    assert two.dtype == torch.float32 and (two - one).norm() < 0.1 * (one - start).norm()


@pytest.mark.parametrize(
    ("script", "mode"), [("sft", LORA), ("reward_model", {}), ("ppo", CRITIC), ("dpo", {}), ("grpo", JUDGE | LORA)]
)
def test_fsdp_in_bf16_gathers_bf16_layers_and_keeps_fp32_weights(script, mode):
    flags = uneven(script, steps=1, fsdp=True, dtype="bfloat16", **mode)
    assert tiny.exit_codes(tiny.start(script, flags, processes=2, prepare=require_no_casts_of_whole_layers)) == [0, 0]
    assert_same_update_but_for_bf16(script, flags)


def test_two_copies_in_bf16_take_the_step_of_one(script):
    flags = uneven(script, steps=1, dtype="bfloat16")
    assert tiny.exit_codes(tiny.start(script, flags, processes=2)) == [0, 0]
    assert_same_update_but_for_bf16(script, flags)


@pytest.mark.parametrize("fsdp", [False, True], ids=["copies", "fsdp"])
def test_an_edited_copy_with_an_unused_weight_runs_on_two_processes_and_resumes(script, fsdp, tmp_path):
    """The edit stops the gradient of the last norm's bias, as a loss that does not use a weight would."""
    source = (tiny.ROOT / f"{script}.py").read_text(encoding="utf-8")
    line = "run.clip_gradients(args.max_grad_norm)"
    edit = "[p for name, p in run.weights.items() if name.endswith('ln_f.bias')][0].grad = None; "
    (tmp_path / "copy.py").write_text(source.replace(line, edit + line), encoding="utf-8")
    flags = uneven(script, fsdp=fsdp, eval_steps=1, resume=True)
    first_step = flags | tiny.length(script, 1, batch_size(script)) | {"fsdp": False}
    tiny.run(script, module=rlhf_run.load(tmp_path / "copy.py"), **first_step)
    assert tiny.exit_codes(tiny.start(str(tmp_path / "copy"), flags, processes=2)) == [0, 0]
    stored = safetensors.torch.load_file(f"{flags['output_dir']}/checkpoint.safetensors")
    assert not next(x for name, x in stored.items() if name.endswith("ln_f.bias/exp_avg")).any()
    assert_close_to_one_process(script, flags, module=rlhf_run.load(tmp_path / "copy.py"))


def count_trained_tokens(folder):
    """Each process notes how many tokens it embeds for training."""

    def note(layer, inputs):
        if isinstance(layer, torch.nn.Embedding) and layer.num_embeddings > 200 and torch.is_grad_enabled():
            with (folder / os.environ["RANK"]).open("a") as file:
                print(inputs[0].numel(), file=file)

    torch.nn.modules.module.register_module_forward_pre_hook(note)


def test_two_processes_share_the_work(script):
    rows, tokens = [{"prompt": x, "completion": "yes", "chosen": "yes", "rejected": "nay"} for x in "abcdefgh"], []
    for processes in (1, 2):
        folder, flags = tiny.new_folder(), tiny.flags(script, rows, micro_batch_tokens=16)
        children = tiny.start(script, flags, processes, prepare=partial(count_trained_tokens, folder))
        assert tiny.exit_codes(children) == [0] * processes
        tokens.append([sum(map(int, (folder / str(rank)).read_text().split())) for rank in range(processes)])
    (alone,), shares = tokens
    assert max(shares) < 0.7 * alone
