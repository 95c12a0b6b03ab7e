"""Sampling in rounds: their size changes no token, it follows the real cache, and lack of memory loses no run."""

import itertools
import re

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import tiny
from resuming import at_update, saved_state
from rlhf_run.models import sampling
from rlhf_run.stages import rl

LINEAR = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 4, "linear_value_head_dim": 4}
LATENT = {"kv_lora_rank": 4, "q_lora_rank": 4, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 6}
MORE = {
    "gemma3_text": tiny.MODERN | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_5_text": tiny.MODERN | LINEAR | {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2": tiny.MODERN | {"layer_types": ["conv", "full_attention"]},
    "jamba": tiny.MODERN | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4},
    "deepseek_v3": LATENT | {"intermediate_size": 32, "num_key_value_heads": 2, "first_k_dense_replace": 2},
}
FAMILIES = [name for name in tiny.FAMILIES | MORE if "bert" not in name and name != "mamba"]
ROWS = [{"prompt": " ".join("abcde"[(i * i + n) % 5] for i in range(n))} for n in (1, 4, 9, 14)]


def model(family, **changes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiny, "FAMILIES", tiny.FAMILIES | MORE)
        return tiny.model(family, "words", **changes)


def set_room(monkeypatch, size):
    monkeypatch.setattr(sampling, "free_for_sampling", lambda *_: size)


@pytest.mark.parametrize(("family", "script"), list(zip(FAMILIES, itertools.cycle(tiny.RL))))
def test_rounds_pieces_and_growth_change_no_token_of_a_plain_loop(family, script, monkeypatch, seen):
    module, flags = tiny.PLAIN[script], {"batch_size": 8, "response_length": 12, "temperature": 2.0}
    monkeypatch.setattr(sampling, "SPARE", 2)
    for room, piece in [(2**30, 8192), (2**30, 12), (1, 3)]:
        set_room(monkeypatch, room)
        monkeypatch.setattr(sampling, "PIECE", piece)
        tiny.run(script, ROWS, model_name_or_path=model(family), save_steps=0, num_ppo_epochs=1, **flags)
    lm, run = tiny.load(model(family)).requires_grad_(False), seen.runs[0]
    copies = getattr(run.args, "group_size", 1)
    episodes = rl.draw_episodes(module.next_prompts(run.data.rows, 1, 8 // copies, run.args), copies, 1, run.args)
    expected = []
    for episode in episodes:
        ids = list(episode.ids)
        for uniform in episode.uniforms:
            chances = (lm(torch.tensor([ids]), use_cache=False).logits[0, -1].double() / 2).softmax(0)
            ids.append(int((chances.cumsum(0) < uniform).sum()))
            if ids[-1] == 0:
                break
        expected.append(ids)
    assert [[text.ids for text in rollout.texts] for rollout in seen.rollouts] == [expected] * 3


@pytest.mark.parametrize("family", ["gpt2", "llama", *MORE])
def test_a_round_is_sized_by_what_transformers_own_cache_holds(family, monkeypatch):
    folder, length = model(family, max_position_embeddings=1024), 900
    monkeypatch.setattr(sampling, "SPARE", 0)
    set_room(monkeypatch, 10**8)
    text = tiny.start_up("grpo", ROWS[:1], model_name_or_path=folder, response_length=length - 1).text
    cache = tiny.load(folder)(torch.ones(1, length, dtype=torch.long), use_cache=True).past_key_values
    held = torch.utils._pytree.tree_leaves([vars(layer) for layer in cache.layers])
    size = sum(x.nbytes for x in held if isinstance(x, torch.Tensor))
    assert int(re.search(r"holds (\d+)", text)[1]) == pytest.approx(10**8 / size, rel=0.02)


def test_a_round_does_not_depend_on_the_micro_batch_or_on_a_resume():
    flags = tiny.flags("grpo", lr_scheduler_type="constant", resume=True)
    texts = [tiny.printed("grpo", **flags | {"micro_batch_tokens": n, "save_steps": 1}) for n in (16, 4096)]
    assert len({re.search(r"holds (\d+)", text)[1] for text in texts}) == 1


class Copies(TorchDispatchMode):
    """Counts the numbers that are written by the operations that can copy a cache."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), options=None):
        result = operation(*args, **options or {})
        if re.match(r"aten\.(cat|constant_pad_nd|index_select|copy_|clone)\.", str(operation)) and result.ndim == 4:
            self.count += result.numel()
        return result


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("gemma3_text", {"sliding_window": 100})])
def test_a_token_does_not_copy_the_cache(family, changes, monkeypatch):
    folder, counter, sample = model(family, **changes), Copies(), rl.sample_all

    def counted(*args):
        with counter:
            return sample(*args)

    monkeypatch.setattr(rl, "sample_all", counted)
    tiny.run("grpo", ROWS[:1], model_name_or_path=folder, response_length=120, stop_token="none", total_episodes=4)
    final_cache = 4 * 2 * 2 * 8 * 120  # rows, layers, keys and values, their width, and tokens
    assert 0 < counter.count < 8 * final_cache  # a copy for each token would make it 60 times


def out_of_memory(is_due):
    def check(layer, inputs):
        if isinstance(layer, torch.nn.Embedding) and is_due(inputs[0].shape):
            raise torch.OutOfMemoryError

    return torch.nn.modules.module.register_module_forward_pre_hook(check)


@pytest.mark.parametrize("script", tiny.RL)
def test_sampling_halves_its_round_when_memory_runs_out(script, capsys):
    flags = {"batch_size": 8, "total_episodes": 24}
    with out_of_memory(lambda shape: shape[1] == 1 and shape[0] > 3):
        short = tiny.run(script, **flags)
    assert re.findall(r"now holds (\d+)", capsys.readouterr().out) == ["4", "2"]
    torch.testing.assert_close(short.weights, tiny.run(script, **flags).weights, atol=1e-5, rtol=0)


def test_running_out_of_memory_in_training_keeps_the_last_whole_step_and_its_advice_works(script, seen):
    flags = tiny.flags(script, save_steps=0, adam_epsilon=1e-3, **tiny.length(script, 3))
    advice = tiny.refused("--resume", "--micro_batch_tokens", "--gradient_checkpointing")
    with out_of_memory(lambda _: torch.is_grad_enabled() and seen.runs[-1].step == 3), advice:
        tiny.run(script, **flags)
    assert saved_state(flags["output_dir"])["step"] == 2
    resumed = tiny.run(script, **flags, resume=True, micro_batch_tokens=32, gradient_checkpointing=True)
    straight = tiny.run(script, **flags | {"output_dir": str(tiny.new_folder())})
    torch.testing.assert_close(resumed.weights, straight.weights, atol=1e-5, rtol=0)


def test_a_step_that_runs_out_of_memory_between_its_updates_is_kept_and_says_so(capsys):
    def fail():
        raise torch.OutOfMemoryError

    flags = tiny.flags("ppo", save_steps=0, total_episodes=16)
    with at_update(6, fail), tiny.refused("--resume"):
        tiny.run("ppo", **flags)
    assert saved_state(flags["output_dir"])["step"] == 3 and "only some of its updates" in capsys.readouterr().out
    assert tiny.run("ppo", **flags, resume=True).metrics[-1]["step"] == 4


def test_the_mask_of_a_shared_prompt_has_the_dtype_of_attention():
    dtypes = set()

    def note(module, args, options, _):
        if isinstance(module, transformers.PreTrainedModel) and getattr(options.get("attention_mask"), "ndim", 0) == 4:
            dtypes.add(options["attention_mask"].dtype)

    with torch.nn.modules.module.register_module_forward_hook(note, with_kwargs=True):
        tiny.run("dpo", dtype="bfloat16")
    assert dtypes == {torch.bfloat16}
