import copy

import pytest
import torch

from rlhf_kernels import keep_gradient, kept_gradient, token_logprobs


@pytest.mark.parametrize("tied", [False, True])
def test_kept_gradients_add_up_in_place_to_those_of_float64(tied, monkeypatch):
    monkeypatch.setattr("rlhf_kernels.logprobs.CHUNK_LOGITS", 4 * 11)
    torch.manual_seed(0)
    layers = torch.nn.ModuleList([torch.nn.Embedding(11, 3, padding_idx=2), torch.nn.Linear(3, 11, bias=False)])
    if tied:
        layers[1].weight = layers[0].weight
    exact = copy.deepcopy(layers).double()
    for layer in layers:
        keep_gradient(layer)
    kept = [kept_gradient(p) for p in layers.parameters()]
    for ids, targets in torch.randint(11, (3, 2, 9)):
        token_logprobs(layers[0](ids), layers[1].weight, targets)[0].sum().backward()
        exact[1](exact[0](ids)).log_softmax(1)[range(9), targets].sum().backward()
    torch.testing.assert_close(kept, [p.grad.float() for p in exact.parameters()])


def test_frozen_and_bf16_weights_are_left_to_autograd():
    for layer in (torch.nn.Embedding(4, 2).requires_grad_(False), torch.nn.Embedding(4, 2).bfloat16()):
        keep_gradient(layer)
        assert kept_gradient(layer.weight) is None and layer.weight.grad is None and not layer.sparse
