"""How often a step makes the host wait for the GPU, as torch itself counts it."""

import warnings

import pytest
import torch

import tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_a_step_waits_neither_for_each_pass_nor_for_each_token(script, family, monkeypatch):
    module, waits = tiny.SCRIPTS[script], []

    def counted_steps(run, show, steps=module.Run.steps):
        for step in steps(run, show):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn")
                yield step
                torch.cuda.set_sync_debug_mode("default")
            waits.append([f"{x.filename}:{x.lineno}" for x in caught if "called a synchronizing" in str(x.message)])

    monkeypatch.setattr(module.Run, "steps", counted_steps)
    flags = {"model_name_or_path": tiny.model(family), "dtype": "bfloat16", "batch_size": 8, "micro_batch_tokens": 48}
    if script == "ppo":
        flags |= {"response_length": 16, "stop_token": "none", "reward_model_path": tiny.model(family, labels=1)}
    tiny.run(script, **flags, **tiny.length(script, 3, 8))
    sampling, optimiser_steps, metrics = 16 // 4, 2, 5
    sampling += family == "gemma2"  # the cache of its one sliding-window layer copies the window's size
    assert len(waits[1]) == (sampling + optimiser_steps + metrics if script == "ppo" else 1), waits[1]
