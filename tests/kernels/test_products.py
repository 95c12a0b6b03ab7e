"""The oneDNN products give what float64 gives, on any x86 processor."""

import copy

import pytest
import torch

from rlhf_kernels import speed_up_linear_layers, token_logprobs
from rlhf_kernels.cpu import products

pytestmark = pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="this torch has no oneDNN")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    calls, product = [], products.onednn_product
    for name, value in {"use_onednn": lambda: True, "SMALL": 1, "TILE": 8}.items():
        monkeypatch.setattr(products, name, value)
    monkeypatch.setattr(products, "onednn_product", lambda *args: calls.append(1) or product(*args))
    torch.manual_seed(0)
    return calls


class Conv1D(torch.nn.Module):
    """A linear layer as GPT-2 stores it."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = (torch.nn.Parameter(torch.randn(shape)) for shape in [(inputs, outputs), outputs])

    def forward(self, x):
        return x @ self.weight + self.bias


def test_linear_layers_match_float64(calls):
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), Conv1D(7, 7), torch.nn.Linear(7, 3, bias=False))
    model[2].requires_grad_(False)
    exact, x = copy.deepcopy(model).double(), torch.randn(4, 2, 10)[:, :, ::2].transpose(0, 1)
    speed_up_linear_layers(model)
    twin = copy.deepcopy(model)  # as PPO makes its reference: it must use weights of its own
    torch.nn.init.zeros_(model[0].weight)
    results = []
    for net, inputs in [(twin, x), (exact, x.double())]:
        y = net(inputs)
        results.append([y, *torch.autograd.grad(y.square().sum() + y.sum(), list(net[:2].parameters()))])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-5, check_dtype=False)
    assert len(calls) == 3 + 2 + 2


def test_a_gradient_penalty_matches_float64(calls):
    model = torch.nn.Sequential(Conv1D(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1, bias=False))
    exact, x = copy.deepcopy(model).double(), torch.randn(4, 5)
    speed_up_linear_layers(model)
    results = []
    for net, inputs in [(model, x), (exact, x.double())]:
        grads = torch.autograd.grad(net(inputs).sum(), list(net.parameters()), create_graph=True)
        results.append(torch.autograd.grad(sum(grad.square().sum() for grad in grads), list(net.parameters())))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4, check_dtype=False)
    assert calls


def test_autocast_keeps_its_precision(calls):
    speed_up_linear_layers(layer := torch.nn.Linear(5, 7))
    with torch.autocast("cpu"):
        assert layer(torch.randn(2, 5)).dtype == torch.bfloat16 and not calls


def test_tiled_logprobs_match_float64(calls, monkeypatch):
    monkeypatch.setattr("rlhf_kernels.logprobs.CHUNK_LOGITS", 11 * 21)
    hidden, weight, targets = torch.randn(19, 10), torch.randn(21, 10), torch.randint(21, (19,))
    inputs = [hidden.requires_grad_(), weight.requires_grad_()]
    ours = token_logprobs(hidden, weight, targets, backend="torch")[0]
    exact = (hidden.double() @ weight.double().T).log_softmax(1)[range(19), targets]
    results = [[y, *torch.autograd.grad(y.square().sum(), inputs)] for y in (ours, exact)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4, check_dtype=False)
    assert calls
