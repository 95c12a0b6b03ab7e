"""Fused token log-probs and masked advantages: Triton on a GPU, a tuned torch path everywhere else."""

from .advantages import masked_gae
from .cpu.products import speed_up_linear_layers
from .cpu.tuning import tune_for_cpu
from .logprobs import output_head, output_logits, token_logprobs

__all__ = [
    "masked_gae",
    "output_head",
    "output_logits",
    "speed_up_linear_layers",
    "token_logprobs",
    "tune_for_cpu",
]
