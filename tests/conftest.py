"""Settings for every test. It imports only torch, triton and pytest, so that tests/kernels runs on a bare GPU box."""

import gc
import os
import tempfile
from pathlib import Path

import pytest
import torch

SCRATCH = tempfile.TemporaryDirectory(prefix="plain-rlhf-tests-")
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HOME": SCRATCH.name, "WANDB_MODE": "offline", "COLUMNS": "120"}
ROOT = Path(__file__).parents[1]
os.environ["PYTHONPATH"] = os.pathsep.join(str(ROOT / folder) for folder in ("", "kernels", "tools", "tests"))
os.environ["OMP_NUM_THREADS"] = "1"  # tiny models are quicker so, and subprocesses round as this process does
torch.set_num_threads(1)

GPU = torch.cuda.is_available()
if not GPU:  # Triton chooses its interpreter when a kernel is defined; rlhf_kernels chooses Triton at each call
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        try:
            import rlhf_kernels.advantages_triton
            import rlhf_kernels.logprobs_triton  # noqa: F401
        except ModuleNotFoundError as error:
            assert error.name == "triton"


def pytest_collection_finish():
    gc.freeze()  # or every collection of garbage would walk through all that torch and transformers have imported


def pytest_sessionfinish():
    gc.unfreeze()  # Triton would report frozen objects as leaked


@pytest.fixture(autouse=True)
def subnormal_numbers():
    """A script's `cli` flushes them to zero for the whole process, which would change the tests that follow."""
    yield
    torch.set_flush_denormal(False)


@pytest.fixture
def device():
    return torch.device("cuda" if GPU else "cpu")


@pytest.fixture
def triton_on(monkeypatch):
    pytest.importorskip("triton")
    if not GPU:
        monkeypatch.setenv("TRITON_INTERPRET", "1")


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    if request.param == "triton":
        request.getfixturevalue("triton_on")
    return request.param


@pytest.fixture(params=["sft", "reward_model", "ppo", "dpo", "grpo"])
def script(request):
    return request.param


@pytest.fixture
def seen(monkeypatch):
    """What the scripts did: their data and runs, PPO's rollouts, and weights and gradients at each optimiser step."""
    import tiny

    with tiny.watching([*tiny.SCRIPTS.values(), *tiny.PLAIN.values()], monkeypatch) as seen:
        yield seen
