"""All that a script's `train` and `evaluate` may ask of `run` and `models`.

Each script provides these for one device, and the runner provides its own. mypy holds both to what is stated here.
The method may also call the small functions of its own file, such as `require`, `shuffled` and `pad`.
The runner takes from it `Args`, `train`, `evaluate`, `SCRIPT` and `SHOWN`, and where it has them `SIDES`,
`normalisation` and `cut_off_score`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn

Rows = list[Any]  # each side has its own class of rows and of texts, with the fields that the script's have
Texts = list[Any]


class Run(Protocol):
    args: Any
    step: int
    total_steps: int
    metrics: dict[str, Any]  # numbers to log at the end of this step
    state: dict[str, Any]  # what lasts from step to step, and through a resume

    def steps(self, total_steps: int, *optimizers: torch.optim.Optimizer) -> Iterator[int]: ...
    def clip_gradients(self, max_norm: float) -> None: ...
    def record(self, terms: dict[str, Tensor], share: Tensor | float) -> None: ...
    def mean(self, name: str) -> float: ...


class Reference(Protocol):
    def __call__(self, *inputs: Any, **options: Any) -> Any: ...
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> Any: ...


class SFTModels(Protocol):
    @property
    def policy(self) -> nn.Module: ...
    def split(self, rows: Rows) -> Iterator[list[int]]: ...
    def total_logprob(self, rows: Rows) -> Tensor: ...


class PairModels(Protocol):
    def split(self, pairs: Rows) -> Iterator[list[int]]: ...
    def measure(self, model: Callable, pairs: Rows) -> Tensor: ...
    def summarise(self, run: Any, pairs: Rows, scores: Tensor, won: Tensor, prefix: str) -> dict: ...


class RewardModels(PairModels, Protocol):
    @property
    def reward_model(self) -> nn.Module: ...


class DPOModels(PairModels, Protocol):
    @property
    def policy(self) -> nn.Module: ...
    @property
    def reference(self) -> Reference: ...


class Policy(Protocol):
    lm: Any

    def __call__(self, *inputs: Any, **options: Any) -> Any: ...
    def logprobs(self, texts: Texts, mask: Tensor, temperature: float | None = None) -> Tensor: ...


class PolicyWithCritic(Policy, Protocol):
    def values(self, texts: Texts, mask: Tensor) -> Tensor: ...


class RLReference(Reference, Protocol):
    def logprobs(self, texts: Texts, mask: Tensor, temperature: float | None = None) -> Tensor: ...


class Tokenizer(Protocol):
    hf: Any


class RLModels(Protocol):
    @property
    def tokenizer(self) -> Tokenizer: ...
    @property
    def policy(self) -> Policy: ...
    @property
    def reference(self) -> RLReference: ...
    def sample(self, prompts: Rows, copies: int, step: int) -> tuple[Texts, Tensor, Tensor]: ...
    def score(self, prompts: Rows, texts: Texts) -> tuple[Tensor, list[dict]]: ...
    def split(self, texts: Texts, rows: Iterable[int]) -> Iterator[list[int]]: ...
    def measure(self, model: Callable, texts: Texts, mask: Tensor) -> Tensor: ...
    def record_policy(self, run: Any, ratio: Tensor, entropy: Tensor, mask: Tensor, is_clipped: Tensor) -> None: ...
    def summarise(self, run: Any, rollout: Any, prefix: str) -> dict: ...


class PPOModels(RLModels, Protocol):
    @property
    def policy(self) -> PolicyWithCritic: ...


if TYPE_CHECKING:
    import dpo
    import grpo
    import ppo
    import reward_model
    import sft

    from . import stages
    from .run import steps

    runs: list[type[Run]] = [steps.Run, sft.Run, reward_model.Run, dpo.Run, ppo.Run, grpo.Run]
    for_sft: list[type[SFTModels]] = [stages.sft.Models, sft.Models]
    for_reward_model: list[type[RewardModels]] = [stages.reward_model.Models, reward_model.Models]
    for_dpo: list[type[DPOModels]] = [stages.dpo.Models, dpo.Models]
    for_ppo: list[type[PPOModels]] = [stages.ppo.Models, ppo.Models]
    for_grpo: list[type[RLModels]] = [stages.grpo.Models, grpo.Models]
