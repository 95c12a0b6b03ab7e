"""Work and waiting that a step does not need."""

import pytest
import torch
from torch.distributed import fsdp
from torch.distributed.utils import _apply_to_tensors
from torch.utils._pytree import tree_leaves

import tiny
from rlhf_run.models.sampling import Sampler
from rlhf_run.run import processes


@pytest.mark.parametrize("way", [tiny.PLAIN, tiny.SCRIPTS], ids=["python", "rlhf-run"])
def test_without_a_kl_penalty_the_reference_runs_only_in_evaluation(way):
    frozen_passes = []

    def note(module, _):
        if type(module).__name__.endswith("Policy") and not any(p.requires_grad for p in module.parameters()):
            frozen_passes.append(module)

    flags = {"kl_coef": 0, "eval_samples": 1, "learning_rate": 0.02, "total_episodes": 20}
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        out = tiny.run("grpo", module=way["grpo"], **flags)
    assert len(frozen_passes) == 2 and abs(out.metrics[-1]["eval/kl"]) > 0.01
    assert not any("objective/kl" in row for row in out.metrics)


@pytest.mark.parametrize("script", tiny.RL)
def test_fsdp_is_given_an_argument_to_index_and_no_tokens_to_walk(script, monkeypatch):
    """Before torch 2.13, FSDP on CUDA fails on a call without arguments. In every version it walks through them."""
    calls = []

    def register(model, name):
        method = getattr(model, name)
        setattr(model, name, lambda *inputs, **options: calls.append((name, inputs)) or method(*inputs, **options))

    monkeypatch.setattr(fsdp, "register_fsdp_forward_method", register)
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, inputs: calls.append(("forward", inputs)) if isinstance(module, Sampler) else None
    ):
        tiny.run(script)
    assert {"cache_sizes", "sample", "forward"} <= {name for name, _ in calls}
    assert all(1 <= len(tree_leaves(inputs)) <= 4 for _, inputs in calls)
    assert all(_apply_to_tensors(torch.clone, x)[0] is x[0] for name, x in calls if name != "cache_sizes")


def test_gradients_are_summed_in_a_few_exchanges(monkeypatch):
    exchanges = []
    monkeypatch.setattr(processes, "sum_over_processes", lambda x: exchanges.append(x) or 2 * x)
    tensors = [torch.randn(3, size).T for size in range(1, 21)]
    expected = [2 * x for x in tensors]
    processes.sum_in_buckets(tensors, size=250)
    assert len(exchanges) == 3 and all(map(torch.equal, tensors, expected))


@pytest.mark.parametrize("script", tiny.RL)
def test_more_micro_batches_bring_no_more_waits_for_the_device(script, monkeypatch):
    def waits(tokens):
        count = []
        with monkeypatch.context() as patch:
            for name in ("item", "tolist", "__bool__"):
                real = getattr(torch.Tensor, name)
                patch.setattr(torch.Tensor, name, lambda x, f=real: count.append(is_ours()) or f(x))
            tiny.run(script, micro_batch_tokens=tokens)
        return sum(count)

    def is_ours():
        return "rlhf_run" in tiny.sys._getframe(2).f_code.co_filename

    assert waits(1) == waits(4096) > 0
