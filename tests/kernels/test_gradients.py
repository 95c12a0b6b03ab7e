"""After `tune_for_cpu`, every way of asking torch for a gradient gives what a plain float64 model gives."""

import copy
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from rlhf_kernels import token_logprobs, tune_for_cpu
from rlhf_kernels.cpu import products


class LanguageModel(nn.Module):
    def __init__(self, is_tied):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 4, padding_idx=2), nn.Linear(4, 11, bias=False)
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        if is_tied:
            self.head.weight = self.embedding.weight

    def get_input_embeddings(self):
        return self.embedding

    def get_output_embeddings(self):
        return self.head

    def forward(self, seed=0, depth=2):
        """The loss on random tokens, through the first `depth` layers. Only the fp32 model uses the kernel."""
        ids, targets = torch.randint(11, (2, 9), generator=torch.Generator().manual_seed(seed))
        hidden = self.embedding(ids)
        for layer in self.layers[:depth]:
            hidden = layer(hidden).tanh()
        if hidden.dtype == torch.float64:
            return nn.functional.cross_entropy(self.head(hidden), targets)
        return -token_logprobs(hidden, self.head.weight, targets)[0].mean()


def gradients(model):
    return [p.grad for p in model.parameters()]


def micro_batches(model):
    for seed in range(3):
        model(seed).backward()
    return gradients(model)


def autograd_grad_alone(model):
    return torch.autograd.grad(model(), list(model.parameters())), gradients(model)


def autograd_grad_before_backward(model):
    model(1).backward()
    loss = model()
    logged = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    loss.backward()
    return logged, gradients(model)


def backward_into_one_weight(model):
    model().backward(inputs=[model.layers[0].weight])
    return gradients(model)


def hooks_that_change_the_gradient(model):
    for p in model.parameters():
        p.register_hook(lambda grad: grad.clamp(-0.02, 0.02))
    return micro_batches(model)


def hooks_after_accumulation(model):
    """Such a hook can take the optimiser's step and free the gradient."""
    seen = {name: [] for name, _ in model.named_parameters()}

    def take(name, p):
        seen[name].append(p.grad)
        p.grad = None

    for name, p in model.named_parameters():
        p.register_post_accumulate_grad_hook(partial(take, name))
    micro_batches(model)
    return seen


def an_unused_weight(model):
    """AdamW skips a weight without a gradient, but decays one whose gradient is zero."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, eps=1e-3)
    for depth in (1, 2, 1):
        model(depth=depth).backward()
        optimizer.step()
        optimizer.zero_grad()
    return list(model.parameters())


def gradients_from_an_earlier_step(model):
    model().backward()
    earlier = gradients(model)
    model.zero_grad()
    return earlier, micro_batches(model)


def checkpointed_layers(model):
    for layer in model.layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return autograd_grad_before_backward(model)


def a_checkpointed_loss(model):
    model.forward = partial(checkpoint, model.forward, use_reentrant=False)
    return autograd_grad_before_backward(model)


USES = [
    micro_batches,
    autograd_grad_alone,
    autograd_grad_before_backward,
    backward_into_one_weight,
    hooks_that_change_the_gradient,
    hooks_after_accumulation,
    an_unused_weight,
    gradients_from_an_earlier_step,
    checkpointed_layers,
    a_checkpointed_loss,
]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("is_tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("onednn", [False, True], ids=["mkl", "onednn"])
def test_gradients_are_those_of_plain_torch(use, is_tied, onednn, monkeypatch):
    if onednn and not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(products, "use_onednn", lambda: onednn)
    monkeypatch.setattr(products, "SMALL", 1)
    monkeypatch.setattr("rlhf_kernels.logprobs.CHUNK_LOGITS", 4 * 11)
    torch.manual_seed(0)
    tuned = LanguageModel(is_tied)
    exact = copy.deepcopy(tuned).double()
    tune_for_cpu(nn.ModuleList([tuned]))
    torch.testing.assert_close(use(tuned), use(exact), check_dtype=False, atol=1e-5, rtol=1e-4)


def test_a_second_derivative_of_logprobs_is_refused():
    model = LanguageModel(is_tied=False)
    with pytest.raises(NotImplementedError, match="create_graph"):
        torch.autograd.grad(model(), model.layers[0].weight, create_graph=True)


@pytest.mark.parametrize("family", ["gpt2", "llama"], ids=["tied", "untied"])
def test_logging_the_norm_of_a_gradient_changes_no_weight(family, monkeypatch):
    pytest.importorskip("transformers")
    import tiny

    flags = {"model_name_or_path": tiny.model(family), "micro_batch_tokens": 1024}
    rows = [{"prompt": letter, "completion": " yes"} for letter in "abcdefgh"]  # one micro-batch in each step
    original = tiny.run("sft", rows, **flags)
    backward, norms = torch.Tensor.backward, []

    def log_and_backward(loss):
        grads = torch.autograd.grad(loss, weights_behind(loss), retain_graph=True, materialize_grads=True)
        norms.append(math.hypot(*(x.norm() for x in grads)))
        backward(loss)

    monkeypatch.setattr(torch.Tensor, "backward", log_and_backward)
    edited = tiny.run("sft", rows, **flags)
    tiny.assert_same_run(edited, original)
    assert norms == pytest.approx([row["train/grad_norm"] for row in original.metrics], rel=1e-5)


def weights_behind(loss):
    nodes, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in nodes if hasattr(node, "variable")]
