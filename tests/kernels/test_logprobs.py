import math

import pytest
import torch

from rlhf_kernels import logprobs as module
from rlhf_kernels import output_logits, token_logprobs


def float64(hidden, weight, targets, bias=None, temperature=1.0, softcap=None):
    logits = hidden.double() @ weight.double().T + (0 if bias is None else bias.double())
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    logprobs = (logits / temperature).log_softmax(1)
    return logprobs.gather(1, targets[:, None])[:, 0], torch.special.entr(logprobs.exp()).sum(1)


def inputs(n, d, v, device, scale=1.0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(n + v)
    hidden, weight, bias = (torch.randn(shape, generator=generator) for shape in [(n, d), (v, d), (v,)])
    leaves = [x.to(device, dtype).requires_grad_() for x in (hidden * scale, weight / d**0.5, bias)]
    return *leaves, torch.randint(v, (n,), generator=generator).to(device)


def assert_matches_float64(hidden, weight, targets, bias, backend, tolerance=1e-5, **options):
    got = token_logprobs(hidden, weight, targets, bias, backend=backend, **options)
    expected = float64(hidden, weight, targets, bias, **options)
    assert got[0].dtype == got[1].dtype == torch.float32 and not got[1].requires_grad
    leaves = [x for x in (hidden, weight, bias) if x is not None and x.requires_grad]
    upstream = torch.linspace(-1, 2, len(targets), device=hidden.device)
    got += torch.autograd.grad((got[0] * upstream).sum(), leaves)
    expected += torch.autograd.grad((expected[0] * upstream).sum(), leaves)
    for a, b in zip(got, expected):
        size = max(1, b.abs().max().item()) if b.numel() else 1
        torch.testing.assert_close(a.double(), b.double(), rtol=0, atol=tolerance * size)


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 13, 1025), (3, 8, 9001), (0, 4, 10)])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.7}, {"softcap": 3.0, "temperature": 1.3}, {"softcap": 30}])
def test_values_and_gradients_match_float64(shape, options, backend, device):
    hidden, weight, bias, targets = inputs(*shape, device)
    assert_matches_float64(hidden, weight, targets, bias, backend, **options)


@pytest.mark.parametrize("rows_per_chunk", [1, 4, 11, 21])
def test_chunks_and_blocks_change_nothing(rows_per_chunk, backend, device, monkeypatch):
    monkeypatch.setattr(module, "CHUNK_LOGITS", rows_per_chunk * 37)
    monkeypatch.setattr(module, "BLOCK_LOGITS", 1)
    hidden, weight, bias, targets = inputs(22, 5, 37, device)
    assert_matches_float64(hidden, weight, targets, bias, backend, temperature=0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_vocabulary_padded_for_alignment_changes_nothing(dtype, backend, device, monkeypatch):
    monkeypatch.setattr(module, "ALIGNMENT", {device.type: 16})
    monkeypatch.setattr(module, "CHUNK_LOGITS", 4 * 48)
    hidden, weight, bias, targets = inputs(9, 5, 37, device, dtype=dtype)
    assert_matches_float64(hidden, weight, targets, bias, backend, 1e-5 if dtype.itemsize == 4 else 1e-2, softcap=2.0)
    torch.testing.assert_close(output_logits(hidden, weight, bias), hidden.float() @ weight.float().T + bias)


def test_two_logits_worked_on_paper(backend, device):
    weight = torch.tensor([[0.0], [math.log(2)]], device=device)
    one = torch.ones(1, 1, device=device)
    logprob, entropy = token_logprobs(one, weight, one[0].long(), temperature=0.5, backend=backend)
    assert (logprob.item(), entropy.item()) == pytest.approx((-0.2231, 0.5004), abs=1e-4)


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_lanes_past_the_vocabulary_count_for_nothing(softcap, backend, device):
    one, weight = torch.ones(1, 1, device=device), torch.full((1025, 1), -20.0, device=device)
    logprob, entropy = token_logprobs(one, weight, one[0].long(), softcap=softcap, backend=backend)
    assert (logprob.item(), entropy.item()) == pytest.approx((-6.9324, 6.9324), abs=1e-4)


def test_peaked_logits(backend, device):
    hidden, weight, _, targets = inputs(6, 8, 5000, device, scale=60)
    assert_matches_float64(hidden, weight, targets, None, backend, tolerance=1e-4)


def test_banned_tokens_leave_the_entropy_finite(backend, device):
    hidden, weight, bias, targets = inputs(3, 4, 5000, device)
    bias = bias.detach().masked_fill(torch.arange(5000, device=device) < 4500, -math.inf)
    assert_matches_float64(hidden, weight, targets.clamp(min=4500), bias, backend)


def test_strided_inputs(backend, device):
    hidden, weight, bias, targets = inputs(10, 12, 66, device)
    weight = weight.T.contiguous().T
    assert_matches_float64(hidden[::2, ::2], weight[::2, ::2], (targets // 2)[::2], bias[::2], backend)


def test_frozen_head(backend, device):
    hidden, weight, bias, targets = inputs(5, 4, 33, device)
    assert_matches_float64(hidden, weight.detach(), targets, bias.detach(), backend)


def test_tied_head(backend, device):
    _, weight, _, targets = inputs(5, 4, 33, device)
    (got,) = torch.autograd.grad(token_logprobs(weight[:5], weight, targets, backend=backend)[0].sum(), weight)
    (expected,) = torch.autograd.grad(float64(weight[:5], weight, targets)[0].sum(), weight)
    torch.testing.assert_close(got, expected)


def test_second_backward_gives_the_same_gradient(backend, device):
    hidden, weight, _, targets = inputs(5, 4, 33, device)
    loss = token_logprobs(hidden, weight, targets, backend=backend)[0].sum()
    torch.testing.assert_close(torch.autograd.grad(loss, weight, retain_graph=True), torch.autograd.grad(loss, weight))


def test_bf16_weight_gradient_is_rounded_once(backend, device, monkeypatch):
    monkeypatch.setattr(module, "CHUNK_LOGITS", 4)
    # 300 chunks add 0.75 each. A running bf16 sum would round most of them up to 1.
    hidden = torch.ones(300, 1, device=device, dtype=torch.bfloat16)
    weight = torch.zeros(4, 1, device=device, dtype=torch.bfloat16, requires_grad=True)
    logprobs, _ = token_logprobs(hidden, weight, torch.zeros(300, device=device).long(), backend=backend)
    logprobs.sum().backward()
    assert logprobs.dtype == torch.float32
    assert weight.grad.flatten().tolist() == [225, -75, -75, -75]


def test_bf16_inputs_give_fp32_accuracy(backend, device):
    hidden, weight, bias, targets = inputs(6, 16, 300, device, scale=10, dtype=torch.bfloat16)
    got, expected = (
        token_logprobs(hidden, weight, targets, bias, backend=backend),
        float64(hidden, weight, targets, bias),
    )
    torch.testing.assert_close(got[0].double(), expected[0], atol=1e-4, rtol=0)
    assert_matches_float64(hidden, weight, targets, bias, backend, tolerance=1e-2)


def test_sampling_sees_the_logits_of_training_under_autocast(backend, device):
    hidden, weight, bias, targets = inputs(6, 16, 300, device, scale=10)
    with torch.autocast(device.type, torch.bfloat16):
        logprobs, _ = token_logprobs(hidden, weight, targets, bias, softcap=20.0, backend=backend)
        logits = output_logits(hidden, weight, bias, softcap=20.0)
    torch.testing.assert_close(logits.log_softmax(1).gather(1, targets[:, None])[:, 0], logprobs, atol=1e-4, rtol=0)


def test_no_tensor_lands_on_the_default_device(backend, device):
    hidden, weight, bias, targets = inputs(5, 4, 33, device)
    with torch.device("meta"):
        assert_matches_float64(hidden, weight, targets, bias, backend, softcap=2.0)


def test_offsets_past_two_to_the_31(triton_on, device, tmp_path, monkeypatch):
    from rlhf_kernels import logprobs_triton

    rows, vocab = 2**15 + 1, 2**16
    if device.type == "cuda":
        if torch.cuda.mem_get_info()[0] < 5 * rows * vocab:
            pytest.skip("needs 10 GB of GPU memory")
        logits = torch.zeros(rows, vocab, device=device)
    else:  # a sparse file holds the logits, and the interpreter runs the last row's program alone
        from triton.runtime.interpreter import interpreter_builder as builder

        logits = torch.from_file(str(tmp_path / "logits"), shared=True, size=rows * vocab).view(rows, vocab)
        monkeypatch.setattr(builder, "set_grid_idx", lambda *_: setattr(builder, "grid_idx", (rows - 1, 0, 0)))
    logits[-1, 5] = math.log(vocab - 1)  # half of the last row's mass
    targets, stats = torch.full((rows,), 5, device=device), torch.zeros(rows, 4, device=device)
    launched = logits if device.type == "cuda" else logits[:1]
    logprobs_triton.reduce_rows(launched, targets, stats, 1.0, None)
    logprobs_triton.differentiate_rows(launched, targets, stats, torch.ones(rows, device=device), 1.0, None)
    assert (stats[-1, 0].item(), logits[-1, 5].item()) == pytest.approx((math.log(0.5), 0.5), abs=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"temperature": 0}, "temperature"), ({"backend": "cuda"}, "backend"), ({"targets": torch.zeros(3)}, r"\(3,\)")],
)
def test_bad_arguments_are_named(change, message):
    arguments = {"hidden": torch.ones(2, 4), "weight": torch.ones(5, 4), "targets": torch.zeros(2).long()}
    with pytest.raises(ValueError, match=message):
        token_logprobs(**arguments | change)


@pytest.mark.parametrize("options", [{}, {"softcap": 3.0, "temperature": 0.7}])
@pytest.mark.parametrize("with_logprobs", [False, True])
def test_a_differentiable_entropy_matches_float64(options, with_logprobs, backend, device, monkeypatch):
    monkeypatch.setattr(module, "CHUNK_LOGITS", 3 * 4200)
    hidden, weight, bias, targets = inputs(7, 5, 4200, device, scale=3)
    upstream, results = torch.linspace(-1, 2, 7, device=device), []
    ours = token_logprobs(hidden, weight, targets, bias, differentiable_entropy=True, backend=backend, **options)
    for logprobs, entropy in (ours, float64(hidden, weight, targets, bias, **options)):
        total = (entropy * upstream).sum() + (logprobs.sum() if with_logprobs else 0)
        results.append(torch.autograd.grad(total, (hidden, weight, bias)))
    torch.testing.assert_close(*results, atol=2e-5, rtol=0)


def test_banned_tokens_leave_the_entropys_gradient_finite(backend, device):
    hidden, weight, bias, targets = inputs(3, 4, 50, device)
    bias = bias.detach().masked_fill(torch.arange(50, device=device) < 40, -math.inf)
    _, entropy = token_logprobs(
        hidden, weight, targets.clamp(min=40), bias, differentiable_entropy=True, backend=backend
    )
    _, expected = float64(hidden, weight[40:], targets * 0, bias[40:])
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), hidden) for x in (entropy, expected)))


def test_a_target_outside_the_vocabulary_has_log_prob_nan_and_no_token_of_its_own(backend, device, monkeypatch):
    monkeypatch.setattr(module, "ALIGNMENT", {device.type: 16})
    hidden, weight, _, _ = inputs(4, 3, 10, device)
    logprobs, _ = token_logprobs(hidden, weight, torch.tensor([-100, 10, 99, 3], device=device), backend=backend)
    assert logprobs.isnan().tolist() == [True, True, True, False]
    logits = hidden @ weight.T
    expected = torch.autograd.grad(logits[3, 3] - logits.logsumexp(1).sum(), (hidden, weight))
    torch.testing.assert_close(torch.autograd.grad(logprobs.sum(), (hidden, weight)), expected)
