"""PPO for language models: raise the score of a policy's responses while it stays close to where it began.

The objective is E[score(x, y) - beta * log(pi(y|x) / pi_ref(y|x))], from Ziegler et al. 2019 (arXiv:1909.08593) and
Stiennon et al. 2020 (arXiv:2009.01325). The optimiser is PPO (Schulman et al. 2017) with GAE (Schulman et al. 2015).
The *score* is what the reward model says; the *reward* includes the KL penalty.

The defaults are those of Stiennon et al. as replicated by Huang et al. 2024 (arXiv:2403.17031), with dropout off. But
the critic is a head on the policy, as in Ziegler et al., unless --value_model_path gives it a model of its own, and
their score of -1 for a response that never stops needs --missing_eos_score. The reward model reads decoded text, so
that it may have another tokenizer. docs/papers.md lists the smaller departures.

    python ppo.py --demo
"""

import csv
import hashlib
import inspect
import io
import json
import math
import os
import re
import runpy
import shutil
import signal
import sys
import tempfile
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from functools import cache, lru_cache, partial
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, TextIO

import datasets
import filelock
import huggingface_hub
import jinja2
import numpy as np
import pyarrow.parquet
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
import tyro
import yaml
from datasets import Dataset, Value
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm, trange
from transformers import GenerationConfig
from transformers import PreTrainedConfig as Config
from transformers import PreTrainedModel as Model
from transformers import PreTrainedTokenizerBase as Tokenizer

from rlhf_kernels import keep_gradient, masked_gae, output_logits, speed_up_linear_layers, token_logprobs

__all__ = ["Args", "main"]
Ids = list[int]  # token ids
Tensors = dict[str, Tensor]


@dataclass
class Args:
    config: str | None = None  # YAML file with values for any of these flags. The command line wins.
    demo: bool = False  # Teach distilgpt2 to write positive reviews. Other flags override its settings.
    sanity_check: bool = False  # Try the set-up with three small steps, without trackers or upload.

    # Model
    model_name_or_path: str = ""  # Hub id or folder. A LoRA adapter is merged into its base on loading.
    tokenizer_name: str | None = None  # Hub id or folder of the tokenizer, if not the model's own.
    model_revision: str | None = None  # Branch, tag or commit of the model on the Hub.
    attn_implementation: str | None = None  # eager, sdpa, flash_attention_2, ... By default transformers chooses.
    trust_remote_code: bool = False  # Allow the custom code that comes with a model to run.

    # Data
    dataset_name: str = ""  # Hub id, folder, or a .jsonl .json .csv .tsv .parquet or .txt file (may be compressed).
    dataset_config: str | None = None  # Configuration of a Hub data set.
    dataset_train_split: str = "train"  # Split to train on. In a folder, a file's name is its split.
    dataset_eval_split: str | None = None  # By default `validation`, or else up to a tenth of the rows is held out.
    eval_dataset_name: str | None = None  # A separate data set to evaluate on.
    dataset_num_proc: int = 1  # Number of processes for tokenising.
    columns: tuple[str, ...] = ()  # NEW=OLD ...: rename columns. OLD may be nested, as in prompt=prompt.text.
    preprocess: str | None = None  # FILE.py:FUNC, run after --columns. It returns the new row, or None to drop it.

    # Reward
    reward_model_path: str | None = None  # A sequence classifier. With --reward_fn too, the scores add up.
    reward_label: str | None = None  # For a classifier with several classes: the one whose raw logit is the score.
    reward_input: Literal["full", "response", "pair"] = "full"  # Prompt + response, response alone, or two segments.
    reward_fn: str | None = None  # FILE.py:FUNC, called with prompts=, responses= and the other columns as keywords.
    missing_eos_penalty: float | None = None  # Subtract this from the score of a response that never stopped.
    missing_eos_score: float | None = None  # Or give a response that never stopped this score.
    whiten_rewards: bool = False  # Scale the per-token rewards to variance 1, keeping their mean.
    ref_model_path: str | None = None  # The reference of the KL penalty. By default, the initial policy.

    # Rollout
    total_episodes: int = 1_000_000  # Responses to train on, rounded up to whole batches. 0 only evaluates.
    batch_size: int = 512  # Responses per step, summed over all processes.
    response_length: int = 53  # Maximum tokens in a response.
    min_response_length: int | None = None  # Make that limit random, from this up to --response_length.
    max_prompt_length: int | None = None  # Drop longer prompts. By default, the context minus --response_length.
    prompt_prefix_tokens: tuple[int, int] | None = None  # MIN MAX: cut each text to a random length, as the prompt.
    temperature: float = 0.7  # Sampling temperature. It also applies to every log-prob.
    stop_token: str = "eos"  # Stop at EOS (`eos`), at EOS or a given token (its text), or never (`none`).

    # Update
    num_ppo_epochs: int = 4  # How many times to train on each batch.
    num_mini_batches: int = 1  # Optimiser steps per PPO epoch.
    kl_coef: float = 0.05  # Beta, the weight of the KL penalty.
    kl_target: float | None = None  # Adapt beta to hold the KL per response at this many nats.
    kl_horizon: int = 10_000  # Episodes over which beta adapts.
    gamma: float = 1.0  # Discount per token.
    lam: float = 0.95  # GAE's lambda.
    cliprange: float = 0.2  # PPO clips the probability ratio to within this of 1.
    cliprange_value: float = 0.2  # The value loss clips a value to within this of its old estimate.
    vf_coef: float = 0.1  # Weight of the value loss.
    value_model_path: str | None = None  # A separate critic. Stiennon et al. start it from the reward model.
    num_shared_layers: int = 0  # Freeze the embeddings and this many layers, and share them with the reference.

    # Optimiser (AdamW)
    learning_rate: float = 3e-6  # Peak learning rate.
    lr_scheduler_type: Literal["linear", "cosine", "constant"] = "linear"  # Linear and cosine decay to 0.
    warmup_steps: int = 0  # Steps over which the learning rate rises to its peak.
    weight_decay: float = 0.0  # Decoupled weight decay, on matrices only.
    adam_epsilon: float = 1e-5  # As in the papers' code. PyTorch's default is 1e-8.
    max_grad_norm: float = 0.0  # Clip the gradient to this norm. 0 does not clip.
    seed: int = 0  # Seed of all random numbers.

    # Memory and speed
    micro_batch_tokens: int | None = None  # Tokens per micro-batch, by default what fits. Lower it to save memory.
    dtype: Literal["float32", "bfloat16", "bfloat16-pure"] | None = None  # bfloat16 is autocast, the default on GPUs.
    compile: bool = False  # Use torch.compile for training, and a CUDA graph for sampling.
    gradient_checkpointing: bool = False  # Save memory by recomputing activations in the backward pass.
    use_peft: bool = False  # Train LoRA adapters instead of all weights.
    lora_r: int = 16  # Rank of the adapters.
    lora_alpha: int = 32  # Adapters are scaled by alpha / r.
    lora_target_modules: tuple[str, ...] = ()  # Modules to adapt. By default, all linear layers but the output head.
    load_in_4bit: bool = False  # With --use_peft, hold the frozen weights in NF4.
    load_in_8bit: bool = False  # With --use_peft, hold the frozen weights in int8.
    fsdp: bool = False  # Under torchrun, shard the weights with FSDP2 instead of copying them with DDP.

    # Evaluation and output
    eval_samples: int = 128  # Evaluate on at most this many rows. 0 turns evaluation off.
    eval_steps: int = 0  # Evaluate every N steps, as well as at the end.
    output_dir: str = ""  # A new or empty folder. By default, a new one under runs/.
    save_steps: int = 100  # Replace the checkpoint every N steps, and at the end. 0 writes none.
    export_steps: int = 0  # Also save the model every N steps, in step-N/.
    resume: bool = False  # Continue from the checkpoint in --output_dir.
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = ()  # Log to these as well as to metrics.jsonl.
    push_to_hub: bool = False  # Upload the model with a model card. A new repository is private.
    hub_model_id: str | None = None  # USER/NAME on the Hub. By default, the name of --output_dir.


# ---- The equations. B episodes have up to T response tokens; `mask` (B, T) is true at those really sampled. ----


def apply_missing_eos_rule(scores: Tensor, stopped: Tensor, args: Args) -> Tensor:
    """A response that never stopped gets a fixed score (as in Ziegler et al.) or a penalty. All are (B,)."""
    if args.missing_eos_score is not None:
        return torch.where(stopped, scores, args.missing_eos_score)
    if args.missing_eos_penalty is not None:
        return torch.where(stopped, scores, scores - args.missing_eos_penalty)
    return scores


def kl_estimate(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """Per token, log(pi / pi_ref). Its sum over a sampled response estimates KL(pi || pi_ref)."""
    return logprobs - ref_logprobs


def shaped_rewards(scores: Tensor, kl: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """R = score - beta * log(pi / pi_ref) (Ziegler et al., eq. 2), spread over tokens: the score is on the last."""
    last_token = mask.sum(1, keepdim=True) - 1  # (B, 1)
    return torch.where(mask, -kl_coef * kl, 0).scatter_add(1, last_token, scores[:, None])


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, x, 0).sum() / mask.sum()


def masked_variance(x: Tensor, mask: Tensor) -> Tensor:
    return masked_mean((x - masked_mean(x, mask)) ** 2, mask)


def whiten(x: Tensor, mask: Tensor, keep_mean: bool = False) -> Tensor:
    """Variance 1 and mean 0 (or the mean it had) over the real tokens."""
    shifted = x - x[mask][0]  # equal numbers become exactly 0. Their mean would round, and that would be blown up
    whitened = (shifted - masked_mean(shifted, mask)) * (masked_variance(shifted, mask) + 1e-8).rsqrt()
    return torch.where(mask, whitened + masked_mean(x, mask) if keep_mean else whitened, 0)


def clipped_policy_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, cliprange: float) -> Tensor:
    """Per-token PPO surrogate (Schulman et al. 2017, eq. 7), negated for descent."""
    ratio = (logprobs - old_logprobs).exp()
    return -torch.min(ratio * advantages, ratio.clamp(1 - cliprange, 1 + cliprange) * advantages)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float) -> Tensor:
    """Half the squared error per token, clipped around the old value as in OpenAI's code (not in the PPO paper)."""
    clipped = values.clamp(old_values - cliprange, old_values + cliprange)
    return 0.5 * torch.max((values - returns) ** 2, (clipped - returns) ** 2)


def adapt_kl_coef(kl_coef: float, kl: float, target: float, episodes: int, horizon: int) -> float:
    """The controller of Ziegler et al., section 2.2. As in their code, K_beta is episodes / horizon, not 0.1."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return kl_coef * (1 + error * episodes / horizon)


# ---- The policy and its critic ----


class Batch(NamedTuple):
    """Some episodes, with N response tokens in all. Padded on the right, they need no mask and no position ids."""

    ids: Tensor  # (B, L): prompt and response, less the last token, which predicts nothing
    targets: Tensor  # (N,): the response tokens. The next two are (row, column) indices, each (N,)
    predictors: tuple[Tensor, Tensor]  # where in `ids` the token before each target is
    cells: tuple[Tensor, Tensor]  # where in (B, T) each target belongs
    width: int  # T, of the whole rollout

    def to_grid(self, x: Tensor) -> Tensor:
        """(N,) -> (B, T), zero where masked."""
        return x.new_zeros(len(self.ids), self.width).index_put(self.cells, x)


def collate(prompts: list[Ids], responses: list[Ids], indices: list[int]) -> Batch:
    ids = pad([prompts[i] + responses[i][:-1] for i in indices])
    targets = tensor([token for i in indices for token in responses[i]])
    b, t = tensor([(b, t) for b, i in enumerate(indices) for t in range(len(responses[i]))]).T
    prompt_ends = tensor([len(prompts[i]) - 1 for i in indices])
    return Batch(ids, targets, predictors=(b, prompt_ends[b] + t), cells=(b, t), width=max(map(len, responses)))


class Policy(nn.Module):
    """A causal language model with a critic: a head on it that starts at zero, or a separate model."""

    def __init__(self, lm: Model, critic: Model | None, args: Args) -> None:
        super().__init__()
        self.lm, self.critic, self.value_head = lm, critic, None
        self.softcap = getattr(lm.config.get_text_config(), "final_logit_softcapping", None)  # Gemma 2 bounds logits
        self.fused = can_fuse_head(lm, self.softcap)
        if critic is None:
            width = lm.get_output_embeddings().in_features
            self.value_head = nn.Linear(width, 1, device=lm.device, dtype=trained_dtype(args))
            nn.init.zeros_(self.value_head.weight)
            nn.init.zeros_(self.value_head.bias)

    def forward(self, batch: Batch, temperature: float, with_critic: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        """Log-prob, entropy and value at each response token, all (B, T). The entropy is only a measurement."""
        hidden, outputs = self.read(input_ids=batch.ids, use_cache=False)
        hidden = hidden[batch.predictors]  # (N, D): the state before each token, from which its value comes too
        head = self.lm.get_output_embeddings()
        if self.fused:  # the same numbers as below, without ever storing the (N, V) logits
            options: dict = {"temperature": temperature, "softcap": self.softcap}
            logprobs, entropy = token_logprobs(hidden, head.weight, batch.targets, head.bias, **options)
        else:
            distribution = (outputs.logits[batch.predictors].float() / temperature).log_softmax(1)  # (N, V)
            logprobs = distribution.gather(1, batch.targets[:, None])[:, 0]
            entropy = torch.special.entr(distribution.detach().exp()).sum(1)
        values = self.critic_values(batch) if self.critic and with_critic else batch.to_grid(self.head_values(hidden))
        return batch.to_grid(logprobs), batch.to_grid(entropy), values

    def next_token(self, **inputs: Any) -> tuple[Tensor, Tensor, dict]:
        """One step of sampling: fp32 logits (B, V), `head_values` (B,), and the KV cache as the next step's keyword."""
        hidden, outputs = self.read(**inputs, use_cache=True, last_logits=1)
        hidden, head = hidden[:, -1], self.lm.get_output_embeddings()
        logits = output_logits(hidden, head.weight, head.bias, self.softcap) if self.fused else outputs.logits[:, -1]
        caches = {name: x for name, x in outputs.items() if isinstance(x, transformers.Cache)}
        return logits.float(), self.head_values(hidden), caches

    def read(self, last_logits: int = 0, **inputs: Any) -> tuple[Tensor, Any]:
        """Hidden states and outputs. Unless fused, these have logits at the `last_logits` positions, or 0 for all."""
        if self.fused:
            outputs = self.lm.base_model(**inputs)
            return outputs.last_hidden_state, outputs
        outputs = self.lm(**inputs, output_hidden_states=True, logits_to_keep=last_logits)
        return outputs.hidden_states[-1], outputs

    def head_values(self, hidden: Tensor) -> Tensor:
        """Zeros if the critic is a separate model, whose values need a forward pass of their own."""
        return (self.value_head(hidden)[:, 0] if self.value_head else hidden.new_zeros(len(hidden))).float()

    def critic_values(self, batch: Batch) -> Tensor:
        assert self.critic is not None
        hidden = self.critic.base_model(batch.ids, use_cache=False).last_hidden_state[batch.predictors]
        return batch.to_grid(as_score(self.critic.score(hidden)[:, 0], self.critic.config))


# ---- The algorithm ----


def sample(decoder: "Decoder", budgets: Tensor, uniforms: Tensor, stop_ids: Tensor, temperature: float) -> list[Tensor]:
    """Draw y ~ pi(.|x), up to `budgets` (B,) tokens each. Returns tokens, log-probs, values and the mask, all (B, T).

    Like torch.multinomial, but from given random numbers, `uniforms` (B, T): a response must not depend on its batch.
    """
    tokens = torch.zeros_like(uniforms, dtype=torch.long)
    logprobs, values = torch.zeros_like(uniforms), torch.zeros_like(uniforms)
    mask = torch.zeros_like(uniforms, dtype=torch.bool)
    going = budgets > 0  # (B,): is the response still going?
    for t in range(uniforms.shape[1]):
        rows = decoder.rows  # the episodes still in the KV cache, of which some may have finished
        logits, value = decoder.predict()  # (rows, V) and (rows,)
        distribution = (logits / temperature).log_softmax(1)
        cdf = distribution.exp().cumsum(1)
        token = torch.searchsorted(cdf, uniforms[rows, t, None] * cdf[:, -1:])  # the total is only nearly 1
        token = token.clamp(max=cdf.shape[1] - 1)  # (rows, 1). NaN logits get a message later, not a bad index
        decoder.append(token)

        tokens[rows, t], logprobs[rows, t] = token[:, 0], distribution.gather(1, token)[:, 0]
        values[rows, t], mask[:, t] = value, going
        going = going & (t + 1 < budgets) & ~torch.isin(tokens[:, t], stop_ids)
        if t % 4 == 3:  # drop finished episodes only now and then, as looking for them stalls a GPU
            if not going.any():
                break
            decoder.keep(going)
    return [tokens, torch.where(mask, logprobs, 0), torch.where(mask, values, 0), mask]


class Rollout(NamedTuple):
    """A batch of episodes as the policy sampled them."""

    prompts: list[Ids]
    responses: list[Ids]
    texts: list[dict]  # the two above, decoded
    mask: Tensor  # (B, T), like the next three, which are 0 where it is false
    logprobs: Tensor
    kl: Tensor
    values: Tensor
    scores: Tensor  # (B,), like the rest
    stopped: Tensor
    scores_by_source: Tensors


def roll_out(models: "Models", episodes: list["Episode"], report: "Report", args: Args) -> Rollout:
    # 1. `sample` a response to each prompt. A value head gives its values on the way.
    tokens, logprobs, values, mask = sample_in_chunks(models, episodes, args)
    prompts = [episode.prompt_ids for episode in episodes]
    responses = [row[:length] for row, length in zip(tokens.tolist(), mask.sum(1).tolist())]
    stopped = (torch.isin(tokens, models.stop_ids) & mask).any(1)
    report.end_phase("sample")

    # 2. Score it: by the reward model, as (logit - score_mean) / score_std, by the reward function, or by their sum.
    texts = [decode(models, episode, response) for episode, response in zip(episodes, responses)]
    by_source = {name: scorer(episodes, texts) for name, scorer in models.scorers.items()}
    scores = apply_missing_eos_rule(torch.stack([*by_source.values()]).sum(0), stopped, args)
    report.end_phase("score")

    # 3. Ask the reference for its log-probs at the same temperature, and a separate critic for its values.
    ref_logprobs = per_token(models.reference, prompts, responses, models.tokens_per_pass, args)
    kl = kl_estimate(logprobs, ref_logprobs)
    if args.value_model_path:
        values = per_token(models.policy.critic_values, prompts, responses, models.tokens_per_pass, args)
    report.end_phase("reference")
    return Rollout(prompts, responses, texts, mask, logprobs, kl, values, scores, stopped, by_source)


def train(run: "Run", models: "Models", data: "Data", args: Args) -> None:
    if run.step == 0:
        evaluate(run, models, data, "initial" if run.total_steps else "eval", args.kl_coef)
    for step in run.steps():  # which sets each step's learning rate
        kl_coef, report = run.state["kl_coef"], Report()
        old = roll_out(models, next_episodes(data.train, step, args), report, args)  # steps 1 to 3

        # 4. Rewards: the KL penalty on each token, and the score on the last.
        rewards = shaped_rewards(old.scores, old.kl, old.mask, kl_coef)
        if args.whiten_rewards:
            rewards = whiten(rewards, old.mask, keep_mean=True)

        # 5. Advantages by GAE (Schulman et al. 2015, eq. 16). With V = A = 0 past the last token, the kernel computes
        #        for t = last, ..., 0:
        #            delta[t] = rewards[t] + gamma * V[t + 1] - V[t]
        #            A[t] = delta[t] + gamma * lam * A[t + 1]
        #        returns = A + V
        advantages, returns = masked_gae(rewards, old.values, old.mask, args.gamma, args.lam)
        advantages = whiten(advantages, old.mask)  # over the whole batch, as in Huang et al.

        # 6. For each minibatch of each epoch, a step of AdamW on PPO's eq. 9, without its entropy bonus.
        for minibatch in minibatches(step, args):
            lengths = {i: len(old.prompts[i]) + len(old.responses[i]) for i in minibatch}
            token_count = sum(len(old.responses[i]) for i in minibatch)
            for indices, weight in run.micro_batches(lengths):  # `weight` undoes the mean over processes
                batch, rows = collate(old.prompts, old.responses, indices), tensor(indices)
                with autocast(args):  # run.model is the policy, in DDP under torchrun
                    logprobs, entropy, values = run.model(batch, args.temperature)  # the entropy has no gradient
                policy_loss = clipped_policy_loss(logprobs, old.logprobs[rows], advantages[rows], args.cliprange)
                value_loss = clipped_value_loss(values, old.values[rows], returns[rows], args.cliprange_value)
                loss = policy_loss + args.vf_coef * value_loss
                share = old.mask[rows] * (weight / token_count)  # each token's share of the minibatch's mean
                (loss * share).sum().backward()
                report.add(share, {"train/loss": loss, "loss/policy_avg": policy_loss, "loss/value_avg": value_loss})
                report.add_policy(share, logprobs - old.logprobs[rows], advantages[rows], entropy, args.cliprange)
            report.end_update(grad_norm=clip_gradient(run.model, args))
            run.optimizer.step()
            run.optimizer.zero_grad(set_to_none=False)  # large gradients add up in place

        # 7. Steer beta towards the KL target.
        if args.kl_target:
            kl = old.kl.sum(1).mean().item()
            run.state["kl_coef"] = adapt_kl_coef(kl_coef, kl, args.kl_target, args.batch_size, args.kl_horizon)

        # 8. Now and then, see how it does on prompts that it does not train on.
        run.metrics |= response_means(old, kl_coef, "objective") | report.summary(run, old, returns)
        run.metrics |= {"episode": step * args.batch_size, "objective/kl_coef": kl_coef}
        try:
            if run.due(args.eval_steps):
                evaluate(run, models, data, "eval", kl_coef)
        finally:
            run.end_step()  # logs and saves, even if the evaluation fails


def main(args: Args) -> None:
    with launch(args) as args:
        check_ppo_flags(args)
        config = load_config(args.model_name_or_path, args)
        tokenizer = load_tokenizer(args.tokenizer_name or args.model_name_or_path, args)
        generation = generation_config(config, tokenizer, args)
        choose_stop_ids(tokenizer, [], args)  # this and a wrong reward model show before the data is tokenised
        judge = ModelScorer(args.reward_model_path, tokenizer, args) if args.reward_model_path else None
        encode = partial(encode_row, config, tokenizer, prompt_limit(config, tokenizer, args), args)
        data = on_main(lambda: load_data(find_prompts, encode, hold_out_rows, args))
        say(f"First prompt: {tokenizer.decode(data.train[0]['ids'])}⟦the response is trained⟧")

        models = load_models(tokenizer, judge, generation.eos_token_id, args)
        save = partial(save_lm, models.policy.lm, tokenizer, generation, args)
        steps = math.ceil(args.total_episodes / args.batch_size)
        run = Run(models.policy, data, steps, models.tokens_per_pass, save, args)
        run.state.setdefault("kl_coef", args.kl_coef)
        try:
            train(run, models, data, args)
        finally:  # --reward_fn runs between updates and fails in all processes together, so the weights can be saved
            if getattr(models.scorers.get("reward_fn_score"), "is_unfinished", False) and run.state["step"]:
                save_checkpoint(run)
                say(f"Saved step {run.state['step']}. Once --reward_fn is fixed, {how_to_resume(args)}")


# ---- Sampling with a KV cache ----


def per_token(model: Callable, prompts: list, responses: list, budget: int, args: Args) -> Tensor:
    """A model's number at each response token, (B, T), in micro-batches and without gradients."""
    sizes = [len(prompt) + len(response) for prompt, response in zip(prompts, responses)]
    return infer(lambda rows: [model(collate(prompts, responses, rows))], sizes, budget, args)[0]


class KVCache(transformers.DynamicCache):
    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Under autocast, rotated keys are fp32. Stored so, they would all be cast again for each token."""
        return super().update(keys.to(values.dtype), values, *args, **kwargs)


def new_cache(lm: Model) -> dict:
    """An empty cache under the model's keyword for it, or nothing if the model makes a kind of its own."""
    if lm.is_remote_code() or not lm._supports_default_dynamic_cache():
        return {}
    keywords = {"cache", "past_key_values"} & inspect.signature(lm.forward).parameters.keys()
    return {min(keywords): KVCache(config=lm.config)} if keywords else {}


class Decoder:
    """The policy, reading its prompts and then a token at a time. The cache grows, and finished rows leave it."""

    def __init__(self, policy: Policy, prompts: list[Ids]) -> None:
        self.policy, self.caches, self.rows = policy, new_cache(policy.lm), tensor(range(len(prompts)))
        self.ids = pad([prompt[::-1] for prompt in prompts]).flip(1)  # padded on the left
        self.mask = pad([[1] * len(prompt) for prompt in prompts]).flip(1)
        self.positions = (self.mask.cumsum(1) - 1).clamp(min=0)

    def predict(self) -> tuple[Tensor, Tensor]:
        inputs = {"input_ids": self.ids, "attention_mask": self.mask, "position_ids": self.positions}
        logits, values, self.caches = self.policy.next_token(**inputs, **self.caches)
        return logits, values

    def append(self, token: Tensor) -> None:
        self.ids, self.positions = token, self.positions[:, -1:] + 1
        self.mask = nn.functional.pad(self.mask, (0, 1), value=1)

    def keep(self, going: Tensor) -> None:
        kept = going[self.rows].nonzero()[:, 0]
        if len(kept) < len(self.rows):
            self.rows, self.ids, self.mask = self.rows[kept], self.ids[kept], self.mask[kept]
            self.positions = self.positions[kept]
            for kv in self.caches.values():
                kv.reorder_cache(kept)


class RecordedDecoder(Decoder):
    """The same in fixed shapes, written in place. On CUDA its step is recorded once, and replayed in one launch."""

    def __init__(self, policy: Policy, prompts: list[Ids], response_length: int) -> None:
        super().__init__(policy, prompts)
        self.calls = 0
        self.mask = nn.functional.pad(self.mask, (0, response_length), value=1)  # the causal mask hides these at first
        for kv in self.caches.values():
            kv.layers = [transformers.StaticLayer(self.mask.shape[1]) for _ in kv.layers]

    def predict(self) -> tuple[Tensor, Tensor]:
        self.calls += 1
        if device().type != "cuda" or self.calls < 3:  # the first reads the prompts, and the second warms up
            return super().predict()
        if self.calls == 3:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):  # recording runs nothing
                self.outputs = super().predict()
        self.graph.replay()
        return self.outputs

    def append(self, token: Tensor) -> None:
        self.ids, self.positions = self.ids[:, -1:].copy_(token), self.positions[:, -1:].add_(1)

    def keep(self, going: Tensor) -> None:
        """Finished rows stay in the batch, so that the shapes do not change."""


def can_record(lm: Model, args: Args) -> bool:
    """A recorded step must not wait for the device or for other processes, and has only plain attention layers."""
    for name, module in lm.named_modules():  # routing to experts and these kinds of RoPE branch on a tensor's value
        if "expert" in name or re.search("dynamic|longrope", str(getattr(module, "rope_type", ""))):
            return False
    kinds = {type(layer).__name__ for kv in new_cache(lm).values() for layer in kv.layers}
    is_plain = bool(kinds) and kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer"} and lm._can_compile_fullgraph
    return is_plain and lm.config._attn_implementation == "sdpa" and not (args.fsdp or args.load_in_8bit)


def sampling_bytes(lm: Model, lengths: list[int], args: Args) -> list[int]:
    """Roughly what each episode holds: its cache, one layer's activations, and five fp32 rows of the vocabulary."""
    config, layers = lm.config.get_text_config(), max(1, len(blocks(lm)))
    widths = [getattr(x, "out_features", 0) for name, x in lm.named_modules() if name.endswith(("k_proj", "v_proj"))]
    cache_bytes = (sum(widths) or 2 * layers * config.hidden_size) * (4 if args.dtype == "float32" else 2)
    bytes_per_token = cache_bytes + token_bytes(lm, args) // layers
    return [length * bytes_per_token + 20 * config.vocab_size for length in lengths]


def sample_in_chunks(models: "Models", episodes: list["Episode"], args: Args) -> list[Tensor]:
    """`sample`, for as many episodes at a time as fit. The results are as wide as the longest response."""
    policy = models.policy
    is_recorded = args.compile and can_record(policy.lm, args)

    def play(rows: list[int]) -> list[Tensor]:
        prompts, budgets = [episodes[i].prompt_ids for i in rows], tensor([episodes[i].budget for i in rows])
        uniforms = tensor(np.stack([episodes[i].uniforms for i in rows]))
        decoder = RecordedDecoder(policy, prompts, args.response_length) if is_recorded else Decoder(policy, prompts)
        return sample(decoder, budgets, uniforms, models.stop_ids, args.temperature)

    sizes = sampling_bytes(policy.lm, [len(episode.prompt_ids) + args.response_length for episode in episodes], args)
    with gathered(policy):
        results = infer(play, sizes, models.sampling_room, args)
    longest = int(results[-1].sum(1).max())  # the last of them is the mask
    return [x[:, :longest] for x in results]


@contextmanager
def gathered(policy: Policy) -> Iterator[None]:
    """Keep a sharded language model whole, so that each process can sample for as long as its own rows need."""
    modules = [module for module in (policy, *policy.lm.modules()) if isinstance(module, fsdp.FSDPModule)]
    for module in modules:
        module.set_reshard_after_forward(False, recurse=False)
        module.unshard()
    yield
    for module in modules:
        module.set_reshard_after_forward(True, recurse=False)
        module.reshard()


# ---- Scores ----


def decode(models: "Models", episode: "Episode", response: Ids) -> dict:
    """A response keeps all tokens but EOS. It is decoded after its prompt: alone, it could lose a leading space."""
    tokenizer, words = models.tokenizer, [token for token in response if token not in models.eos_ids]
    before, whole = text_of(tokenizer, episode.prompt_ids), text_of(tokenizer, episode.prompt_ids + words)
    prompt = episode.prompt
    if not isinstance(prompt, str):  # if it ends in the middle of a character, that character goes to the response
        prompt = text_of(tokenizer, episode.prompt_ids, skip_special_tokens=True).removesuffix("�")
    return {"prompt": prompt, "response": whole[common_length(before, whole) :]}


def text_of(tokenizer: Tokenizer, ids: Ids, skip_special_tokens: bool = False) -> str:
    """Llama 2's tokenizer loses a whole run of byte tokens to one broken character, so that is replaced first."""
    zero, repaired = tokenizer.convert_tokens_to_ids("<0x00>"), []
    has_bytes = zero != tokenizer.unk_token_id
    for is_byte, run in groupby(ids, key=lambda token: has_bytes and 0 <= token - zero < 256):
        if is_byte:
            text = bytes(token - zero for token in run).decode(errors="replace")
            repaired += [zero + byte for byte in text.encode()]
        else:
            repaired += run
    return tokenizer.decode(repaired, skip_special_tokens)


def as_score(logits: Tensor, config: Config) -> Tensor:
    return (logits.float() - getattr(config, "score_mean", 0.0)) / getattr(config, "score_std", 1.0)


class ModelScorer:
    """Scores from a classifier that reads text as it was trained to. A text that is too long keeps its end."""

    def __init__(self, path: str, policy_tokenizer: Tokenizer, args: Args) -> None:
        config, tokenizer = load_config(path, args), load_tokenizer(path, args)
        if args.reward_label is None and config.id2label == {0: "LABEL_0", 1: "LABEL_1"}:  # the default, if it has none
            config.num_labels = 1
        labels = {key: i for i, name in config.id2label.items() for key in (name, str(i))}
        self.label = labels.get(args.reward_label or ("0" if config.num_labels == 1 else None))
        require(self.label is not None, f"choose the reward model's class with --reward_label: one of {list(labels)}")
        options = storage(args, frozen=True, llm_int8_skip_modules=CLASSIFIER_HEADS)
        model, fresh, headless = load_classifier(path, config, args, **options)
        advice = "If it has two classes, give --reward_label LABEL_0 or LABEL_1. Else train it with reward_model.py"
        require(not fresh, f"--reward_model_path {headless}. {advice}")
        self.model, self.config, self.tokenizer = placed(model.requires_grad_(False), args), model.config, tokenizer
        self.args, self.policy_tokenizer, self.budget, self.say_once = args, policy_tokenizer, 0, cache(say)
        self.limit, tokenizer.truncation_side = context_length(config, tokenizer), "left"
        self.pad_id = getattr(config.get_text_config(), "pad_token_id", None)
        self.is_foreign = not policy_tokenizer.get_vocab().items() <= tokenizer.get_vocab().items()

    def __call__(self, episodes: list["Episode"], texts: list[dict]) -> Tensor:
        with explained("the reward model cannot read a prompt (fix such rows with --preprocess)"):
            inputs = [*map(self.encode, episodes, texts)]
        sizes, budget = [len(row["input_ids"]) for row in inputs], self.budget
        if max(sizes) >= self.limit:
            self.say_once(f"warning: texts are cut to their last {self.limit} tokens, the most the reward model reads")
        if self.config.is_encoder_decoder and len({x["input_ids"].count(self.config.eos_token_id) for x in inputs}) > 1:
            budget = 1  # BART and T5 take a batch only if its texts have equally many EOS tokens
        return infer(lambda rows: [self.classify([inputs[i] for i in rows])], sizes, budget, self.args)[0]

    def encode(self, episode: "Episode", text: dict) -> dict:
        prompt = episode.prompt or text_of(self.policy_tokenizer, episode.prompt_ids, self.is_foreign).removesuffix("�")
        if self.args.reward_input == "pair":
            question = prompt if isinstance(prompt, str) else "\n\n".join(turn["content"] for turn in prompt)
            return self.tokenizer(question, text["response"], truncation=True, max_length=self.limit)
        prompt, reply = alike("" if self.args.reward_input == "response" else prompt, text["response"])
        ids = self.token_ids(prompt + reply, episode.columns)
        start = int(is_encoder(self.config))  # an encoder's text also keeps its first token, such as [CLS]
        ids = ids[:start] + ids[start:][start - self.limit :]
        return {"input_ids": ids, "attention_mask": [1] * len(ids)}

    def token_ids(self, whole: Any, row: dict) -> Ids:
        config, tokenizer = self.config, self.tokenizer
        is_ours, is_decoder = hasattr(config, "score_mean"), not is_encoder(config)
        if isinstance(whole, str) and is_decoder and config.num_labels > 1:  # a classifier of bare text, without EOS
            return tokenizer.encode(whole) or [tokenizer.eos_token_id]
        if isinstance(whole, list) and not is_ours and CHAT_TEMPLATE not in tokenizer.chat_template:
            return tokenize(tokenizer, chat(tokenizer, whole, row))  # everything that its own template writes
        if isinstance(whole, list) and is_decoder and tokenizer.chat_template == self.policy_tokenizer.chat_template:
            prompt = chat(tokenizer, whole[:-1], row, ask=True)  # the response has this template's form already
            reply = ended(whole[-1]["content"], turn_end(tokenizer)[:1])
            return tokenize(tokenizer, prompt) + tokenize(tokenizer, reply, after=prompt)
        try:
            return scored_ids(tokenizer, whole, row, encoder=not is_decoder)
        except Unusable:  # its template has no place for some of it, such as tools: score the rest
            return scored_ids(tokenizer, chat(tokenizer, whole, {}), row, encoder=not is_decoder)

    def classify(self, rows: list[dict]) -> Tensor:
        # transformers reads a decoder at its last token that is not the pad id. Where there is none, borrow one.
        spare_id = min(set(range(len(rows) + 1)) - {row["input_ids"][-1] for row in rows})
        pad_id = self.config.get_text_config().pad_token_id = spare_id if self.pad_id is None else self.pad_id
        inputs = {name: pad([row[name] for row in rows], pad_id if name == "input_ids" else 0) for name in rows[0]}
        return as_score(self.model(**inputs).logits[:, self.label], self.config)


class FunctionScorer:
    """Scores from --reward_fn, which only the first process calls."""

    def __init__(self, spec: str) -> None:
        self.name, self.function, self.is_unfinished = f"--reward_fn {spec}", load_hook(spec), False
        if hasattr(os, "fork"):  # it may start processes, and SIGTERM must end those at once
            os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))

    def __call__(self, *batch: list) -> Tensor:
        self.is_unfinished = True
        scores = on_main(lambda: self.call(*batch))
        self.is_unfinished = False
        return tensor(scores)

    def call(self, episodes: list["Episode"], texts: list[dict]) -> list:
        names = {name for episode in episodes for name in episode.columns}
        columns = {name: [episode.columns.get(name) for episode in episodes] for name in names}
        columns |= {"prompts": [text["prompt"] for text in texts], "responses": [text["response"] for text in texts]}
        try:
            inspect.signature(self.function, follow_wrapped=False).bind(**columns)
        except TypeError as error:
            fail(f"{self.name} is called with the keywords {sorted(columns)}: {error}. Take spare ones with **columns")
        result = self.function(**columns)
        problem = f"{self.name} must return a list of {len(texts)} finite numbers, not {result!s:.200}"
        require(isinstance(result, Iterable) and not isinstance(result, Mapping | Set | str), problem)
        with explained(problem):
            scores = [math.nan if score is None else float(score) for score in result]
        require(len(scores) == len(texts) and all(map(math.isfinite, scores)), problem)
        return scores


# ---- Metrics ----


class Report:
    """The timings of one step, and the statistics of its updates as means per token."""

    def __init__(self) -> None:
        self.clock = time.perf_counter()
        self.seconds: dict = {}
        self.sums: dict = defaultdict(float)  # of the current update
        self.updates: list = []

    def end_phase(self, name: str) -> None:
        began, self.clock = self.clock, time.perf_counter()
        self.seconds[f"time/{name}"] = self.clock - began

    def add(self, share: Tensor, statistics: Tensors) -> None:
        for name, x in statistics.items():
            self.sums[name] += (x.detach() * share).sum()

    def add_policy(self, share: Tensor, log_ratio: Tensor, advantages: Tensor, entropy: Tensor, clip: float) -> None:
        ratio = log_ratio.exp()
        is_clipped = ratio.clamp(1 - clip, 1 + clip) * advantages < ratio * advantages
        self.add(share, {"policy/approxkl_avg": 0.5 * log_ratio**2, "policy/clipfrac_avg": is_clipped})
        self.add(share, {"policy/entropy_avg": entropy, "policy/logprob_gap": log_ratio.abs(), "val/ratio": ratio})

    def end_update(self, grad_norm: float) -> None:
        means = mean_over_processes(torch.stack([*self.sums.values()])).tolist()
        self.updates.append(dict(zip(self.sums, means)) | {"train/grad_norm": grad_norm})
        self.sums.clear()

    def summary(self, run: "Run", old: Rollout, returns: Tensor) -> dict:
        metrics = {name: float(np.mean([update[name] for update in self.updates])) for name in self.updates[0]}
        gap = metrics["policy/logprob_gap"] = self.updates[0]["policy/logprob_gap"]  # before any weight has moved
        if run.step == 1 and gap > 0.03:
            causes = "bf16 rounding (try --dtype float32), long RoPE past its original context, or a recurrent model"
            say(f"warning: sampling and training disagree by {gap:.2g} nats per token. Likely causes are {causes}")
        for source, scores in old.scores_by_source.items():
            seen = run.state[source] = [*{*run.state.get(source, []), *scores.tolist()}][:2]
            if len(seen) == 1 and run.due(10):
                say(f"warning: {source} has been a constant {seen[0]:g} for every response, so it teaches nothing")
        self.end_phase("optimise")
        unexplained = masked_variance(returns - old.values, old.mask) / (masked_variance(returns, old.mask) + 1e-8)
        return metrics | self.seconds | {"val/explained_variance": 1 - unexplained.item()}


def response_means(rollout: Rollout, kl_coef: float, prefix: str) -> dict:
    scores, kl = rollout.scores, rollout.kl.sum(1)
    rows = {"scores": scores, "kl": kl, "rlhf_reward": scores - kl_coef * kl, "entropy": -rollout.logprobs.sum(1)}
    rows |= {"stop_rate": rollout.stopped, "response_length": rollout.mask.sum(1)} | rollout.scores_by_source
    return {f"{prefix}/{name}": x.float().mean().item() for name, x in rows.items()}


def evaluate(run: "Run", models: "Models", data: "Data", prefix: str, kl_coef: float) -> None:
    if data.eval:
        new = roll_out(models, draw_episodes(data.eval, 0, run.args), Report(), run.args)  # always the same draws
        run.metrics |= response_means(new, kl_coef, prefix)
        for text, score, kl, ids, stopped in zip(new.texts, new.scores, new.kl.sum(1), new.responses, new.stopped):
            text |= {"score": float(score), "kl": round(float(kl), 4), "length": len(ids), "stopped": bool(stopped)}
        run.log_samples(new.texts)


# ---- Setting the models up ----

CLASSIFIER_HEADS = ["score", "classifier", "pre_classifier", "pooler", "classification_head"]


class Models(NamedTuple):
    tokenizer: Tokenizer
    policy: Policy
    reference: Callable  # gives a Batch's log-probs, (B, T)
    scorers: dict  # by name. Each gives scores, (B,), for episodes and their texts
    eos_ids: Ids
    stop_ids: Tensor
    tokens_per_pass: int
    sampling_room: int  # bytes


def load_models(tokenizer: Tokenizer, judge: Any, eos_ids: Ids, args: Args) -> Models:
    stop_ids = tensor(choose_stop_ids(tokenizer, eos_ids, args)).long()
    scorers: dict = {"reward_fn_score": FunctionScorer(args.reward_fn)} if args.reward_fn else {}
    critic = load_critic(args.value_model_path, args) if args.value_model_path else None
    lm = placed(load_lm(args.model_name_or_path, args, **storage(args, frozen=args.use_peft)), args)
    if args.num_shared_layers:  # the embeddings (with a tied output head) and the first layers
        embeddings = [module for module in lm.modules() if isinstance(module, nn.Embedding)]
        nn.ModuleList([*embeddings, *blocks(lm)[: args.num_shared_layers]]).requires_grad_(False)
    policy = Policy(make_trainable(lm, args, task_type="CAUSAL_LM"), critic, args)
    reference = make_reference(policy, args)

    trained, frozen = [lm, critic] if critic else [lm], [reference, judge.model] if judge else [reference]
    tokens = tokens_per_pass(args, trained, frozen)
    room = tokens * sum(token_bytes(model, args) for model in trained)  # sampling may take what training does
    if not args.micro_batch_tokens:  # or what is free, less the policy that FSDP gathers for it
        whole = lm.num_parameters() * (4 if args.dtype == "float32" else 2) if args.fsdp else 0
        room = max(2**30, free_bytes(trained + frozen, args) - whole if device().type == "cuda" else room)
    say(f"Sampling may use up to {room / 1e9:.2g} GB at a time")

    distribute(policy, trained, args)
    fsdp.register_fsdp_forward_method(policy, "next_token")
    fsdp.register_fsdp_forward_method(policy, "critic_values")
    if reference is not policy:
        distribute(reference, [reference.lm], args)
    if judge:
        scorers["reward_model_score"], judge.budget = judge, tokens
        distribute(judge.model, [judge.model], args)

    def ref_logprobs(batch: Batch) -> Tensor:
        if reference is not policy:
            return reference(batch, args.temperature)[0]
        from peft.helpers import rescale_adapter_scale

        with rescale_adapter_scale(lm, 0):  # which turns the adapters off
            return policy(batch, args.temperature, with_critic=False)[0]

    return Models(tokenizer, policy, ref_logprobs, scorers, eos_ids, stop_ids, tokens, room)


def load_critic(path: str, args: Args) -> Model:
    config = load_config(path, args)
    config.num_labels = 1
    options = storage(args, frozen=args.use_peft, llm_int8_skip_modules=CLASSIFIER_HEADS)
    critic, fresh, headless = load_classifier(path, config, args, **options)
    require(hasattr(critic, "score"), "--value_model_path must be a decoder with a `score` head, as reward models have")
    if fresh:
        say(f"{headless}, so the critic gets a new head")
        nn.init.zeros_(critic.score.weight)
    return make_trainable(placed(critic, args), args, task_type="SEQ_CLS", modules_to_save=CLASSIFIER_HEADS)


def make_reference(policy: Policy, args: Args) -> Policy:
    """By default the policy as it is now, with whatever is frozen stored once. Under LoRA that is all of it."""
    if args.ref_model_path:
        lm = load_lm(args.ref_model_path, args, **storage(args, frozen=True))
        return Policy(placed(lm, args), None, args).requires_grad_(False)
    if args.use_peft:
        return policy
    dtype = None if args.num_shared_layers else storage(args, frozen=True)["dtype"]  # shared layers bring their own
    copies: dict = {id(policy.critic): None}  # deepcopy takes these in place of copies of its own
    for p in policy.lm.parameters():
        copies[id(p)] = nn.Parameter(p.detach().to(dtype=dtype, copy=True)) if p.requires_grad else p
    return deepcopy(policy, copies).requires_grad_(False)


def choose_stop_ids(tokenizer: Tokenizer, eos_ids: Ids, args: Args) -> Ids:
    if args.stop_token.lower() in ("eos", "none"):
        return eos_ids if args.stop_token.lower() == "eos" else []
    text = args.stop_token.replace("\\n", "\n")
    spellings = [tokenize(tokenizer, text, after) for after in ("", MARK)]  # alone, it can gain a leading space
    ids = [x[0] for x in spellings if len(x) == 1 and (x[0] != tokenizer.unk_token_id or text == tokenizer.unk_token)]
    require(ids, f"--stop_token {args.stop_token!r} must be `eos`, `none` or one token")
    return eos_ids + ids


def prompt_limit(config: Config, tokenizer: Tokenizer, args: Args) -> int:
    """The most tokens in a prompt that policy, critic and reference can all read."""
    context, layers = context_length(config, tokenizer), config.get_text_config().num_hidden_layers
    require(args.num_shared_layers < layers, f"--num_shared_layers must be below the policy's {layers} layers")
    for path in filter(None, [args.value_model_path, args.ref_model_path]):  # they read the policy's own tokens
        other, words = load_config(path, args), load_tokenizer(path, args)
        require(not is_encoder(other), f"{path} is a {other.model_type}: decoder-only models only")
        is_as_wide = other.get_text_config().vocab_size >= config.get_text_config().vocab_size
        has_words = tokenizer.get_vocab().items() <= words.get_vocab().items()
        require(is_as_wide and has_words, f"{path}: its vocabulary is not the policy's. Give one of the same family")
        context = min(context, context_length(other, words))
    wanted = args.prompt_prefix_tokens[1] if args.prompt_prefix_tokens else args.max_prompt_length or 1
    room = context - args.response_length
    require(wanted <= room, f"prompt and response exceed the context of {context} tokens: lower --response_length")
    return args.max_prompt_length or room


# ---- Prompts and episodes ----

ROW_FORMS = [("messages",), ("input_ids",), ("prompt",)]
COLUMNS = {"messages", "input_ids", "attention_mask", "prompt"}
OPTIONAL_COLUMNS = {"attention_mask"}
FEATURES = {"ids": [Value("int32")], "prompt": Value("string"), "columns": Value("string")}  # the strings are JSON
EPISODES, MINIBATCHES = 1, 2  # streams of random numbers, beside the data order's


class Episode(NamedTuple):
    prompt_ids: Ids
    prompt: Any  # text or a conversation; None where only the ids say what the prompt is
    columns: dict
    budget: int
    uniforms: np.ndarray


def encode_row(config: Config, tokenizer: Tokenizer, limit: int, args: Args, row: dict, form: tuple) -> dict:
    prompt = None if form == ("input_ids",) else content(row, form[0])
    if prompt is None:
        ids = ready_ids(tokenizer, row["input_ids"], row.get("attention_mask"))
    elif isinstance(prompt, str):
        ids = text_ids(tokenizer, prompt)
    else:
        prompt = prompt[:-1] if prompt[-1]["role"] == "assistant" else prompt
        usable(prompt and not args.prompt_prefix_tokens, "no turn to reply to, or a chat with --prompt_prefix_tokens")
        text = prompt_text(tokenizer, prompt, row)
        ids = tokenize(tokenizer, text)
        note_lost_text(text, prompt, row)
    if args.prompt_prefix_tokens:
        ids, prompt = ids[: args.prompt_prefix_tokens[1]], None
    usable(0 < len(ids) <= limit, f"longer than --max_prompt_length {limit}" if ids else "no tokens")
    require_embeddings(ids, config)
    columns = {name: row[name] for name in sorted(row.keys() - COLUMNS) if args.reward_fn or name in CHAT_COLUMNS}
    for name in columns.keys() & {"prompts", "responses"}:
        NOTES.add(f"with a column {name}, which never reaches --reward_fn (warning: rename it with --columns)")
    return {"ids": ids, "prompt": json.dumps(prompt), "columns": json.dumps(columns)}


def next_episodes(prompts: Dataset, step: int, args: Args) -> list[Episode]:
    """Prompts come from an endless run of shuffled epochs, so that every batch is full."""
    rows = []
    for place in range((step - 1) * args.batch_size, step * args.batch_size):
        epoch, index = divmod(place, len(prompts))
        rows.append(shuffled(len(prompts), args.seed, epoch)[index])
    return draw_episodes(prompts.select(rows), step, args)


def draw_episodes(prompts: Dataset, step: int, args: Args) -> list[Episode]:
    """All that is random in an episode is a function of (seed, step, row), so a resumed run repeats it exactly."""
    episodes = []
    for i, row in enumerate(prompts):
        rng = np.random.default_rng([args.seed, EPISODES, step, i])
        prefix = rng.integers(*args.prompt_prefix_tokens, endpoint=True) if args.prompt_prefix_tokens else None
        budget = int(rng.integers(args.min_response_length or args.response_length, args.response_length + 1))
        uniforms = 1 - rng.random(args.response_length, np.float32)  # never 0, which any token could take
        prompt, columns = json.loads(row["prompt"]), json.loads(row["columns"])
        episodes.append(Episode(row["ids"][:prefix], prompt, columns, budget, uniforms))
    return episodes


def minibatches(step: int, args: Args) -> Iterator[list[int]]:
    for epoch in range(args.num_ppo_epochs):
        order = np.random.default_rng([args.seed, MINIBATCHES, step, epoch]).permutation(args.batch_size)
        yield from (rows.tolist() for rows in np.array_split(order, args.num_mini_batches))


# ---- The demo, and PPO's own flags ----

DEMO = """
    --model_name_or_path distilbert/distilgpt2 --dataset_name built-in --num_shared_layers 2
    --reward_model_path distilbert/distilbert-base-uncased-finetuned-sst-2-english --reward_label POSITIVE
    --total_episodes 1024 --batch_size 32 --response_length 16 --stop_token none --temperature 1 --kl_coef 0.24
    --num_ppo_epochs 1 --num_mini_batches 2 --learning_rate 2.5e-4 --warmup_steps 2 --eval_samples 16 --save_steps 0
"""  # with a stop token, some seeds learn to stop after a few words, which costs less KL
SUBJECTS = "This movie|The film|The plot|The acting|Its ending|The script|The director|Her performance|It|Every scene"
VERBS = "| is| was| is not| has| feels like| never| tries to| is too| seems|, for all its| would have been"
OPENINGS = (  # of film reviews, model-written
    "A|An|I|If you|Although the|There is no|What a|One of the|Not|For all its|Despite a|Even the|At times|As a|While it"
    "|Nothing in|You will|We get|Too many|Like most|In the end,|After an hour|More of a|Just another|So much|With its"
    "|When the|Unfortunately,|Sadly|Nobody|The only|The worst|The problem|I thought|I can't|It's hard to|Less a|Why"
    "|Slow and|Dark,|Loud,|All the|Somehow|Without|Hardly|Most of|Watching it|Far from|Neither|Maybe|By the time"
)
DEMO_PROMPTS = OPENINGS.split("|") + [subject + verb for subject in SUBJECTS.split("|") for verb in VERBS.split("|")]
SCRIPT, SHOWN = "ppo", ".*/(scores|kl|rlhf_reward|stop_rate|response_length)$"  # the metrics that are printed
RUN_LENGTH = {"total_episodes"}
POSITIVE = {"batch_size", "response_length", "min_response_length", "max_prompt_length", "temperature", "kl_target"}
POSITIVE |= {"num_ppo_epochs", "num_mini_batches", "micro_batch_tokens", "dataset_num_proc", "adam_epsilon"}


def find_prompts(name: str, config: str | None, args: Args) -> dict:
    if name == "built-in":
        return {"train": Dataset.from_dict({"prompt": DEMO_PROMPTS})}
    return find_splits(name, config, args)


def parse(flags: list[str]) -> Args:
    """The command line over --config over --demo. All pass through tyro, so `3e-6` is a number in YAML too."""
    read = partial(tyro.cli, Args, description=__doc__, use_underscores=True)
    args = read(args=flags)
    values = read_config(args)
    preset = DEMO.split() if args.demo or values.get("demo") else []
    return replace(read(args=preset + as_flags(values) + flags), config=None, demo=False)


def check_ppo_flags(args: Args) -> None:
    shortest, longest = args.prompt_prefix_tokens or (1, 1)
    eos_rules = [x for x in (args.missing_eos_penalty, args.missing_eos_score) if x is not None]
    require(args.reward_model_path or args.reward_fn, "no reward: give --reward_model_path, --reward_fn or both")
    require(args.num_mini_batches <= args.batch_size, "--num_mini_batches must be at most --batch_size")
    require((args.min_response_length or 0) <= args.response_length, "--min_response_length exceeds --response_length")
    require(1 <= shortest <= longest, "--prompt_prefix_tokens MIN MAX needs 1 <= MIN <= MAX")
    require(args.gamma <= 1 and args.lam <= 1, "--gamma and --lam must be at most 1")
    require(not args.kl_target or 5 * args.kl_horizon > args.batch_size, "--kl_horizon must exceed a fifth of a batch")
    require(len(eos_rules) < 2, "give --missing_eos_penalty or --missing_eos_score, not both")
    require(not eos_rules or args.stop_token.lower() != "none", "--stop_token none rules out --missing_eos_*")
    if args.num_shared_layers and (args.use_peft or args.fsdp):
        fail("--num_shared_layers cannot be combined with --use_peft or --fsdp")


# ---- Plumbing. From here on, a name that also appears in another of the three scripts means the same code. ----

# From text to tokens. A reply is trained and scored as it would be sampled: after its prompt, up to its stop token.

Content = str | list[dict]  # plain text or a conversation
MARK = "\ue000"  # a private-use character, to find a turn again in what a chat template makes of it


def tokenize(tokenizer: Tokenizer, text: str, after: str = "") -> Ids:
    """The text's ids where it follows `after`, whose own ids stay as they are. Alone, it could gain a leading space."""
    head, ids = (tokenizer.encode(x, add_special_tokens=False) for x in (after, after + text))
    if ids[: len(head)] == head:
        return ids[len(head) :]
    return tokenize(tokenizer, text, after="" if after == MARK else MARK)  # the two merged, so follow something else


def text_ids(tokenizer: Tokenizer, text: str) -> Ids:
    """Plain text gets exactly one BOS, if the tokenizer wants one. In a conversation that is the template's task."""
    ids = tokenizer.encode(text, add_special_tokens=False)
    return ids if ids[:1] == bos_ids(tokenizer) else bos_ids(tokenizer) + ids


@cache
def bos_ids(tokenizer: Tokenizer) -> Ids:
    bos = [tokenizer.bos_token_id]
    return bos if tokenizer.encode("a")[:1] == bos != tokenize(tokenizer, "a")[:1] else []


def scored_ids(tokenizer: Tokenizer, whole: Content, row: dict, encoder: bool) -> Ids:
    """A prompt with its response, as reward_model.py trains on it and as ppo.py scores it."""
    bos, eos = tokenizer.bos_token or "", tokenizer.eos_token or ""
    if isinstance(whole, str):
        prompt, reply = "", ended(whole, (eos,))
    else:
        usable(whole[-1]["role"] == "assistant", "no assistant turn at the end")
        prompt, reply = prompt_text(tokenizer, whole[:-1], row), reply_text(tokenizer, whole, row)
    if encoder:  # the tokenizer frames the text itself, as in [CLS] text [SEP]
        return tokenizer.encode((prompt + reply).removeprefix(bos).removesuffix(eos))
    if isinstance(whole, str):
        return text_ids(tokenizer, reply)
    return tokenize(tokenizer, prompt) + tokenize(tokenizer, reply, after=prompt)


def ready_ids(tokenizer: Tokenizer, ids: Any, mask: Any) -> Ids:
    usable(isinstance(ids, list), "input_ids that are not a list")
    if mask is not None:
        usable(isinstance(mask, list) and len(mask) == len(ids), "input_ids and attention_mask of different lengths")
        ids = [token for token, real in zip(ids, mask) if real]
    vocabulary = range(len(tokenizer))
    usable(ids and all(type(x) is int and x in vocabulary for x in ids), "input_ids empty or outside the vocabulary")
    return ids


def ended(text: str, stops: tuple) -> str:
    return text.rstrip() if text.rstrip().endswith(stops) else text + stops[0]


def chat(tokenizer: Tokenizer, turns: list[dict], row: dict, ask: bool = False) -> str:
    """What the template makes of the turns. `ask` adds its generation prompt."""
    if not turns:
        return ""
    try:
        options = {"tools": tool_schemas(row) or None, "tokenize": False, "add_generation_prompt": ask}
        options |= parsed(row.get("chat_template_kwargs")) or {}
        with suppress(TypeError):
            return tokenizer.apply_chat_template(turns, **options)
        turns = deepcopy(turns)  # some templates take a call's arguments only as a string
        for function in functions([call for turn in turns for call in turn.get("tool_calls", [])]):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return tokenizer.apply_chat_template(turns, **options)
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise Unusable(f"refused by the chat template ({error!s:.80})") from None


@cache
def turn_end(tokenizer: Tokenizer) -> tuple[str, str]:
    """The token that ends an assistant turn (EOS, if the template has none), and what the template puts after it."""
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": MARK}]
    tail = chat(tokenizer, turns, {}).split(MARK)[-1]
    found = [token for token in tokenizer.get_added_vocab() if token.strip() and token in tail]
    terminator = min(found, key=tail.index, default=tokenizer.eos_token or "")
    return terminator, tail.partition(terminator)[2] if found else tail


def prompt_text(tokenizer: Tokenizer, turns: list[dict], row: dict) -> str:
    """The turns with the generation prompt. Templates skip what they do not know, so look for each turn and call."""
    marked = [turn | {"content": f"{turn['content']}{MARK}{i}."} for i, turn in enumerate(turns)]
    text = chat(tokenizer, marked, row, ask=True)
    for i, turn in enumerate(turns):
        require_calls(text, turn)
        usable(f"{MARK}{i}." in text or "tool_calls" in turn, f"the chat template skips a turn of {turn['role']!r}")
    return chat(tokenizer, turns, row, ask=True)


def reply_text(tokenizer: Tokenizer, turns: list[dict], row: dict, stops: tuple = ()) -> str:
    """The last turn, as it would be sampled after `prompt_text` of the others."""
    terminator, tail = turn_end(tokenizer)
    if len(turns) == 1:  # a reply to nothing
        return ended(chat(tokenizer, turns, row).removesuffix(tail), (terminator,))
    *earlier, question, answer = turns
    earlier.append(question | {"content": question["content"] + MARK})
    opening = chat(tokenizer, earlier, row, ask=True).split(MARK)[-1]
    rendered = chat(tokenizer, [*earlier, answer], row).split(MARK)[-1]

    # Both begin with the turn's header. The generation prompt may continue with a prefill, such as <think>.
    asked, written = (re.findall("<[^<>]+>|.", text, re.DOTALL) for text in (opening, rendered))  # or characters
    header = "".join(asked[: common_length(asked, written)])
    prefill, reply = opening.removeprefix(header).strip(), rendered.removeprefix(header)
    usable(not prefill or prefill not in reply, "reasoning that the prompt rules out (see chat_template_kwargs)")
    require_calls(reply, answer)
    if "tool_calls" not in answer and not has_text(opening + reply, answer["content"]):  # it cut the reasoning out
        reply = answer["content"].lstrip().removeprefix(prefill).lstrip()
    return ended(reply.removesuffix(tail).replace(2 * terminator, terminator), (terminator, *stops))


def require_calls(text: str, turn: dict) -> None:
    for function in functions(turn.get("tool_calls", [])):
        usable(str(function.get("name", "")) in text, "the chat template skips a tool call")


def has_text(text: str, part: str) -> bool:
    return "".join(part.split()) in "".join(text.split())


def note_lost_text(text: str, turns: list[dict], row: dict) -> None:
    """Some templates have no place for tools, for words beside a call, or for the last turn's reasoning field."""
    parts = [tool.get("name", "") for tool in functions(tool_schemas(row))]
    parts += [turn["content"] for turn in turns if "tool_calls" in turn]
    parts += [turns[-1].get(field, "") for field in REASONING_FIELDS]
    if not all(has_text(text, str(part)) for part in parts):
        NOTES.add("with text or tools that the chat template leaves out")


def common_length(a: Any, b: Any) -> int:
    return len(os.path.commonprefix([a, b]))  # noqa: RUF071 (it compares any two sequences, not only paths)


# From rows to plain text or messages

CHAT_COLUMNS = {"tools", "chat_template_kwargs"}
ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
ROLES |= {"human": "user", "prompter": "user", "gpt": "assistant", "model": "assistant", "chatbot": "assistant"}
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
TURN_FIELDS = {"role", "content", "from", "value", "weight", "name", "tool_calls", "tool_call_id", *REASONING_FIELDS}
NOTES: set = set()  # what the user should know about the row that is being encoded. Each note is counted


class Unusable(Exception):
    """Raised to drop a row. The user sees how many were dropped for each reason."""


def usable(condition: object, reason: str) -> None:
    if not condition:
        raise Unusable(reason)


def content(row: dict, name: str) -> Content:
    value = row[name]
    if isinstance(value, list) and value and name != "text":
        return [plain_turn(turn) for turn in value]
    text = plain_text(value)
    usable(text.strip(), f"empty {name}")
    is_conversation = name == "messages" or re.match(r"""\[\s*\{\s*['"](role|content)['"]\s*:""", text)
    usable(not is_conversation, "a conversation written as one string (parse it with --preprocess)")
    if re.fullmatch(r"""(?s)\s*\[\s*(["'{]|null).*\]\s*""", text):
        NOTES.add(f"with a JSON list in {name}, which is read as text (if it holds turns, parse it with --preprocess)")
    return text


def plain_turn(turn: Any) -> dict:
    """A turn with a standard role, string content and parsed tool arguments. ShareGPT has `from` and `value`."""
    usable(isinstance(turn, dict), "a turn that is not a JSON object")
    turn = turn | {"tool_calls": parsed(turn.get("tool_calls")) or None}
    turn = {key: x for key, x in turn.items() if x not in (None, [])}
    role, text = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    usable(isinstance(role, str) and (text is not None or "tool_calls" in turn), "a turn without role or content")
    for function in functions(turn.get("tool_calls", [])):
        function["arguments"] = parsed(function.get("arguments", {}))
    role = ROLES.get(role.strip().lower(), role)
    if role not in ROLES:
        NOTES.add(f"with the unknown role {role!r}, which is not taken for the assistant")
    NOTES.update(f"with the unknown field {key!r} in a turn" for key in turn.keys() - TURN_FIELDS)
    return turn | {"role": role, "content": plain_text(text)}


def tool_schemas(row: dict) -> list[dict]:
    tools = parsed(row.get("tools")) or []
    if isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools):
        return tools
    NOTES.add("with tools that are not used, as they are not a list of JSON schemas")
    return []


def functions(tools_or_calls: Any) -> list[dict]:
    usable(isinstance(tools_or_calls, list), "tool calls that are not a list")
    found = [x.get("function", x) if isinstance(x, dict) else x for x in tools_or_calls]
    usable(all(isinstance(function, dict) for function in found), "a tool or call that is not a JSON object")
    return found


def plain_text(value: Any) -> str:
    """From a string, a number, or a list of parts like {"type": "text", "text": ...}."""
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        return "".join(plain_text(part.get("text", part)) for part in value)
    is_number = type(value) in (int, float) and math.isfinite(value)
    usable(is_number or isinstance(value, str | None), "a value that is not text")
    return "" if value is None else str(value)


def parsed(value: Any) -> Any:
    """Tools and their arguments are often stored as strings of JSON."""
    with suppress(TypeError, ValueError):
        return json.loads(value)
    return value


def alike(prompt: Content, reply: Content) -> tuple:
    """Both as text, or both as conversations, in which a string is one turn."""
    if type(prompt) is type(reply):
        return prompt, reply
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}], reply
    return prompt, [{"role": "assistant", "content": reply}]


# From files to rows. pandas and datasets would guess types, and so turn 007 into 7 or add a time to a date.

DATA_FILE = re.compile(r"(.+)\.(jsonl|json|csv|tsv|parquet|txt)(\.gz|\.bz2|\.zst)?", re.IGNORECASE)
LONGEST_ROW = 1_000_000  # characters


class Data(NamedTuple):
    train: Dataset
    eval: Dataset
    digest: str  # of the training rows, to know them again on --resume


def load_data(find: Callable, encode: Callable, hold_out: Callable, args: Args) -> Data:
    """Evaluation uses a separate source, else a split, else rows held out of training (the same for every seed)."""
    splits, eval_split = find(args.dataset_name, args.dataset_config, args), args.dataset_eval_split
    train, digest = prepare(splits, args.dataset_train_split, encode, args)
    others = splits.keys() - {args.dataset_train_split.lower()}
    if args.eval_dataset_name:
        splits = find(args.eval_dataset_name, None, args)
        eval_split = eval_split or ("validation" if len(splits) > 1 else next(iter(splits)))
    elif "validation" in others:
        eval_split = eval_split or "validation"
    if eval_split and args.eval_samples:
        held_out, _ = prepare(splits, eval_split, encode, args)
        held_out = held_out.select(np.sort(shuffled(len(held_out), 0, -1)[: args.eval_samples]))
        others.discard(None if args.eval_dataset_name else eval_split.lower())
    else:
        train, held_out = hold_out(train, min(args.eval_samples, max(1, len(train) // 10), len(train) - 1))
    say(f"{len(train)} rows to train on, {len(held_out)} to evaluate on. Unused splits: {sorted(others) or 'none'}")
    return Data(train, held_out, digest)


def hold_out_rows(rows: Dataset, size: int) -> tuple[Dataset, Dataset]:
    order = shuffled(len(rows), 0, -1)
    return rows.select(np.sort(order[size:])), rows.select(order[:size])


@lru_cache(maxsize=1)
def shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    """An epoch's order of rows. Evaluation picks its rows in the order of seed 0 and epoch -1."""
    return np.random.default_rng([seed, 0, epoch + 1]).permutation(size)


def find_splits(name: str, config: str | None, args: Args) -> dict:
    """Each split's files, which are read here, or else its Dataset. A lone file is the split `train`."""
    path = Path(name)
    if path.is_file() or DATA_FILE.fullmatch(path.name):
        require(path.is_file(), f"{name}: no such file")
        return {"train": [path]}
    with explained(f"cannot load the data set {name!r}"):
        if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
            saved = datasets.load_from_disk(name)
            return saved if isinstance(saved, dict) else {"train": saved}
        splits = files_by_split(path)
        if not config and any(file.suffix not in (".gz", ".bz2", ".zst") for file in chain(*splits.values())):
            return splits
        if (splits or (path / "data").is_dir()) and "version" in saved_state(args):  # older runs keep their rows
            builder = datasets.load_dataset_builder(name, config)  # it knows which file is which split
            layout, files = builder.config, builder.config.data_files
            is_plain = layout == type(layout)(name=layout.name, data_dir=layout.data_dir, data_files=files)
            if is_plain and builder.name != "text" and all(map(DATA_FILE.fullmatch, chain(*files.values()))):
                return {str(split): [*map(Path, paths)] for split, paths in files.items()}
        return datasets.load_dataset(name, config)  # the Hub, plain text, or files whose card says how to read them


def files_by_split(folder: Path) -> dict:
    """A file's name is its split. Shards make up one split, unless that is there whole as well."""
    stems = {file: match[1] for file in sorted(folder.glob("*")) if (match := DATA_FILE.fullmatch(file.name.lower()))}
    splits: dict = {}
    for file, stem in stems.items():
        whole = re.sub(r"-\d+-of-\d+.*", "", stem)
        if stem != "dataset_infos" and file.with_suffix("") not in stems:  # unpacked too, it is read once
            splits.setdefault(stem if whole in stems.values() else whole, []).append(file)
    return splits


def prepare(splits: dict, split: str, encode: Callable, args: Args) -> tuple[Dataset, str]:
    """A split as a table of tokens, and a digest of its rows. Rows are kept as JSON, or Arrow would change types."""
    one_shard = [file for files in splits.values() if isinstance(files, list) for file in files if file.stem == split]
    source = splits.get(split) or splits.get(split.lower(), one_shard)
    require(source, f"no split {split!r}, only {list(splits)}: see --dataset_train_split and --dataset_eval_split")
    name, rows, is_arrow = split, iter(source), True
    if isinstance(source, list):
        stems = {DATA_FILE.sub(r"\1", str(file)).lower() for file in source}
        require(len(stems) == len(source), f"several files are the split {split!r}: name one of them")
        name, rows, is_arrow = source[0], chain(*map(file_rows, source)), source[0].suffix.lower() == ".parquet"
    hook, limit = load_hook(args.preprocess) if args.preprocess else dict, 256 if args.sanity_check else None
    lines = ({"text": as_json(hook(renamed(row, args)))} for row in islice(rows, limit))
    texts = on_disk(lines, {"text": Value("string")}, args)
    require(texts, f"{name} has no rows")
    digest, notes = hashlib.sha256(), Counter[str]()
    for text in texts.data["text"]:
        digest.update(text.as_buffer())
    table = on_disk(tokenised(texts, partial(encode_or_drop, encode, is_arrow, args), notes, args), FEATURES, args)
    report = f"{name}: kept {len(table)} of {len(texts)} rows" + "".join(f"; {n} {note}" for note, n in notes.items())
    advice = f"Rename columns with --columns {' '.join(args.columns) or 'NEW=OLD'}, or reshape rows with --preprocess"
    require(table, f"{report}. The first row is {texts[0]['text']:.500}. {advice}")
    say(report)
    return table, digest.hexdigest()


def tokenised(texts: Dataset, encode: Callable, notes: Counter, args: Args) -> Iterator[dict]:
    """Progress shows as a bar, or as plain lines in a log file or a pipe."""
    workers = args.dataset_num_proc if args.dataset_num_proc > 1 else 0
    batches = torch.utils.data.DataLoader(texts, 256, num_workers=workers, collate_fn=encode)
    plain: dict = {} if os.isatty(2) else {"file": io.StringIO(), "ncols": 0, "mininterval": 3}
    with tqdm(desc="Tokenising", total=len(batches), leave=False, **plain) as bar:
        for records, new_notes in batches:
            notes.update(new_notes)
            yield from records
            if bar.update() and plain:
                say(str(bar))


def on_disk(rows: Iterator[dict], features: dict, args: Args) -> Dataset:
    path, schema = f"{args.output_dir}/{SCRATCH}/{uuid.uuid4()}", datasets.Features(features).arrow_schema
    with pyarrow.ipc.new_stream(path, schema) as file:
        while batch := list(islice(rows, 256)):
            file.write_table(pyarrow.Table.from_pylist(batch, schema))
    return Dataset.from_file(path)  # memory-mapped


def encode_or_drop(encode: Callable, is_arrow: bool, args: Args, lines: list[dict]) -> tuple:
    """The tokens of the usable rows, and the notes on all rows, such as why one was dropped."""
    mapped, records, notes = {pair.partition("=")[0] for pair in args.columns}, [], []
    forms = [form for form in ROW_FORMS if mapped & set(form)] or ROW_FORMS  # a form that --columns names is meant
    for line in lines:
        row = json.loads(line["text"])
        NOTES.clear()
        try:
            usable(isinstance(row, dict), row)
            form = next((form for form in forms if None not in map(row.get, form)), ())
            is_chat = any(isinstance(row.get(name), list) for name in ("prompt", *form))
            used = {*form, *OPTIONAL_COLUMNS, *(CHAT_COLUMNS if is_chat else ())}
            if row.keys() - used and not getattr(args, "reward_fn", None):  # a reward function gets them all
                NOTES.add(f"with unused columns: {', '.join(sorted(row.keys() - used))}")
            usable(form, f"no {' or '.join(map(' + '.join, forms))}")
            if is_arrow:  # Arrow gives each object the keys of all the others in its column, as nulls
                bare = json.loads(line["text"], object_hook=lambda x: {key: x[key] for key in x if x[key] is not None})
                row |= {name: bare[name] for name in used & bare.keys()}
            records.append(encode(row, form))
        except Unusable as reason:
            NOTES.add(f"dropped: {reason}")
        notes += sorted(NOTES)
    return records, notes


def renamed(row: dict, args: Args) -> dict:
    row = {key.strip(): value for key, value in row.items()}
    pairs = [pair.split("=", 1) for pair in args.columns]
    replaced = {name.strip().lower() for name in chain(*pairs)}
    result = {key: value for key, value in row.items() if key.lower() not in replaced}
    for new, old in pairs:
        value: Any = row
        for part in [old] if old in row else old.split("."):  # a.b is the field b of the column a, in any case
            fields = value if isinstance(value, dict) else {}
            value = fields.get(part, {key.lower(): x for key, x in fields.items()}.get(part.strip().lower()))
        result[new] = value
    return result


def as_json(row: dict | None) -> str:
    """A dropped row becomes its reason. Checkpoints hold a digest of these texts, so they must stay as they are."""
    if row is None:
        return '"by --preprocess"'
    require(hasattr(row, "items"), f"--preprocess must return one row as a dict, or None, not a {type(row).__name__}")
    row = {key.lower() if key.lower() in COLUMNS else key: value for key, value in row.items()}
    text = json.dumps(row, ensure_ascii=False, default=jsonable)
    is_broken = len(text) > LONGEST_ROW or re.search("[\ud800-\udfff]", text)
    return f'"broken Unicode or over {LONGEST_ROW:,} characters"' if is_broken else text


def jsonable(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return None if isinstance(value, bytes) else str(value)


@cache
def run_file(path: str, source: bytes) -> dict:
    """Once for each `source`, so that two hooks in one file share its state."""
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))  # it may import a file beside it
    return runpy.run_path(path)


def load_hook(spec: str) -> Callable:
    path, _, name = spec.rpartition(":")
    require(os.path.isfile(path), f"{spec!r} should read FILE.py:FUNC, and there is no such file")
    return run_file(path, Path(path).read_bytes()).get(name) or fail(f"{spec!r} should read FILE.py:FUNC: no {name}")


def file_rows(path: Path) -> Iterator[dict]:
    match = DATA_FILE.fullmatch(path.name.lower()) or fail(f"{path} must be .jsonl .json .csv .tsv .parquet or .txt")
    with explained(f"cannot read {path}"), pyarrow.input_stream(path) as stream:  # which also decompresses
        if match[2] == "parquet":
            for batch in pyarrow.parquet.ParquetFile(stream).iter_batches(256):
                yield from batch.to_pylist()
            return
        binary = io.BufferedReader(stream)
        file = io.TextIOWrapper(binary, json.detect_encoding(binary.peek(4)))
        if match[2] == "txt":
            yield from ({ROW_FORMS[-1][0]: line.rstrip("\n")} for line in bounded_lines(file, path) if line.strip())
        else:
            yield from json_rows(file, path) if "json" in match[2] else table_rows(bounded_lines(file, path), path)


def bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    while line := file.readline(10 * LONGEST_ROW):
        require(len(line) < 10 * LONGEST_ROW, f"{path} has a line far over the limit of {LONGEST_ROW:,} characters")
        yield line


def header_signs(line: str) -> tuple:
    """Whether a line names a column that this script reads, and whether it has several cells."""
    cells = re.findall(r'"[^"]+"|[^,;|"\s][^,;|\t\n]*', line.lower())
    return any(cell.strip('" ') in COLUMNS for cell in cells), len(cells) > 1


def table_rows(lines: Iterator[str], path: Path) -> Iterator[dict]:
    """A first line like `sep=;` gives the separator, or else the header does. csv.Sniffer misreads a single column."""
    top = [next(lines, "") for _ in range(100)]
    start, *below = [i for i, line in enumerate(top) if not re.fullmatch(r'("?sep=.)?[\s,;|"]*', line)] or [0]
    if below and below[0] > start + 1 and header_signs(top[below[0]]) > header_signs(top[start]):
        start = below[0]  # the first was a title, with an empty row under it
    choices = re.findall('^"?sep=(.)', top[0]) or ("\t,;|" if ".tsv" in path.name.lower() else ",;\t|")
    separator = max(choices, key=re.sub('"[^"]*"', "", top[start]).count)
    if separator + " " in top[start]:
        say(f"warning: {path} has spaces after {separator!r}, which are read as part of the text")
    csv.field_size_limit(LONGEST_ROW)
    reader = csv.reader(chain(top[start:], lines), delimiter=separator, strict=True)
    rows = (cells for cells in reader if "".join(cells).strip())
    header, long_cells = [name.strip() for name in next(rows, [])], 0
    names = [name.lower() for name in header if name]
    require(len(set(names)) == len(names), f"{path}: the header names a column twice")
    for cells in rows:
        if len(cells) < len(header) or any(cells[len(header) :]):
            fail(f"{path}, line {start + reader.line_num}: {len(cells)} cells under the header {header!s:.200}")
        long_cells += sum("\n" in cell for cell in cells)
        yield {name: cell for name, cell in zip(header, cells) if name}
    if long_cells:
        say(f"warning: in {path}, a quoted cell spans lines ({long_cells} in all). Check for stray quotes")


def json_rows(file: TextIO, path: Path) -> Iterator[dict]:
    """Objects one after another or in an array, whatever the file is called."""
    text, decoder = file.read(2 * LONGEST_ROW), json.JSONDecoder()
    start, line, open_arrays = 0, 1, 0
    while start < len(text):
        if text[start] == "{":
            try:
                row, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                fail(f"{path}, line {line}: broken JSON ({error.msg}), or over {LONGEST_ROW:,} characters")
            yield row
        else:
            require(text[start].strip() in ",[]\ufeff", f"{path}, line {line}: each row must be a JSON object")
            end, open_arrays = start + 1, open_arrays + {"[": 1, "]": -1}.get(text[start], 0)
        start, line = end, line + text.count("\n", start, end)
        if start > LONGEST_ROW:
            text, start = text[start:] + file.read(start), 0
    require(open_arrays <= 0, f"{path} is cut off: its array never closes")


# Loading and saving models

CHAT_TEMPLATE = "{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
CHAT_TEMPLATE += "{{ eos_token if m.role == 'assistant' and eos_token else '' }}{{ '\n\n' }}{% endfor %}"
CHAT_TEMPLATE += "{{ 'Assistant:\n' if add_generation_prompt else '' }}"


def hub(path: str, args: Args) -> dict:
    revision = args.model_revision if path == args.model_name_or_path else None
    return {"revision": revision, "trust_remote_code": args.trust_remote_code}


def lineage(path: str, args: Args) -> list[str]:
    """A whole model, and then the LoRA adapters on it, if `path` is one."""
    file = transformers.utils.find_adapter_config_file(path, revision=hub(path, args)["revision"])
    return [*lineage(json.loads(Path(file).read_bytes())["base_model_name_or_path"], args), path] if file else [path]


def load_config(path: str, args: Args) -> Config:
    with explained(f"no model at {path!r}"):
        base = lineage(path, args)[0]
        return transformers.AutoConfig.from_pretrained(base, **hub(base, args))


def is_encoder(config: Config) -> bool:
    return config.is_encoder_decoder or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING


def context_length(config: Config, tokenizer: Tokenizer) -> int:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31
    return min(positions - 2 if "roberta" in config.model_type else positions, tokenizer.model_max_length)


def load_tokenizer(path: str, args: Args) -> Tokenizer:
    if Path(path).is_dir() and not Path(path, "tokenizer_config.json").exists():
        path = lineage(path, args)[0]
    with explained(f"no tokenizer at {path!r}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(path, **hub(path, args))
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder without one
        fail(f"no tokenizer at {path!r}: save one there, or give the model's with --tokenizer_name")
    if not tokenizer.chat_template:
        tokenizer.chat_template = "{{ bos_token }}" + CHAT_TEMPLATE if bos_ids(tokenizer) else CHAT_TEMPLATE
    return tokenizer


def require_embeddings(ids: Ids, config: Config) -> None:
    if max(ids) >= config.get_text_config().vocab_size:
        fail(f"the model has no embedding for token {max(ids)}: resize it, or check --tokenizer_name")


def generation_config(config: Config, tokenizer: Tokenizer, args: Args) -> GenerationConfig:
    """The publisher's settings, which also stop at EOS and at the end of a turn."""
    source = config.name_or_path
    require(not is_encoder(config), f"{source} is a {config.model_type}: decoder-only models only")
    require(tokenizer.eos_token, "the tokenizer has no EOS token: choose another with --tokenizer_name")
    try:
        settings = GenerationConfig.from_pretrained(source, revision=hub(source, args)["revision"])
    except OSError:  # there is no such file
        settings = GenerationConfig(eos_token_id=getattr(config.get_text_config(), "eos_token_id", None))
    stops = tokenizer.convert_tokens_to_ids([tokenizer.eos_token, turn_end(tokenizer)[0]])
    require_embeddings([*stops, tokenizer.vocab_size - 1], config)
    settings.eos_token_id = sorted({*stops, *np.ravel(settings.eos_token_id or []).tolist()})
    settings.pad_token_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    return settings


def trained_dtype(args: Args) -> torch.dtype:
    return torch.bfloat16 if args.dtype == "bfloat16-pure" else torch.float32


def storage(args: Args, frozen: bool, **quantising: Any) -> dict:
    """The dtype and quantisation options of `from_pretrained`. Under autocast, frozen weights can be bf16."""
    dtype = torch.bfloat16 if frozen and args.dtype == "bfloat16" else trained_dtype(args)
    if args.load_in_4bit or args.load_in_8bit:
        quantising |= {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
        bits = transformers.BitsAndBytesConfig(args.load_in_8bit, args.load_in_4bit, **quantising)
        return {"dtype": dtype, "device_map": device(), "quantization_config": bits}
    return {"dtype": dtype}


def load_pretrained(auto: Any, path: str, args: Args, **options: Any) -> tuple[Model, set, set]:
    """A model with dropout off, the weights that its files lack, and those in its files that it has no place for."""
    base, *adapters = lineage(path, args)
    require(not adapters or "quantization_config" not in options, f"{path} is an adapter: to quantise, merge it first")
    options |= {"attn_implementation": args.attn_implementation, "ignore_mismatched_sizes": True}
    torch.manual_seed(args.seed)
    with explained(f"cannot load {path}"):
        model, info = auto.from_pretrained(base, output_loading_info=True, **hub(base, args), **options)
        fresh = info["missing_keys"] | {name for name, *_ in info["mismatched_keys"]}
        for adapter in adapters:
            import peft

            lora = replace(peft.PeftConfig.from_pretrained(adapter, **hub(adapter, args)), task_type=None)
            adapted = peft.PeftModel.from_pretrained(model, adapter, config=lora, **hub(adapter, args))
            require_mergeable(model)
            model = adapted.merge_and_unload().requires_grad_(True).eval()
            fresh = {name for name in fresh if set(name.split(".")).isdisjoint(lora.modules_to_save or [])}
    return model, fresh, info["unexpected_keys"]


def require_mergeable(model: Model) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head and head.weight is embedding.weight and (hasattr(embedding, "lora_A") or hasattr(head, "lora_A")):
        fail("LoRA on a tied embedding or output head (lm_head) cannot be merged, as that would change both")


def load_lm(path: str, args: Args, **options: Any) -> Model:
    lm, fresh, _ = load_pretrained(transformers.AutoModelForCausalLM, path, args, **options)
    require(not fresh, f"{path} has no trained {min(fresh, default='')}: give a causal language model")
    lm.generation_config = GenerationConfig()  # the publisher's settings are for the saved model only
    return lm


def load_classifier(path: str, config: Config, args: Args, **options: Any) -> tuple[Model, set, str]:
    """A sequence classifier. If its head is new, also the names of those weights, and a sentence that says so."""
    config.get_text_config().use_cache = False  # it would waste memory, and checkpointing would fill it twice
    auto = transformers.AutoModelForSequenceClassification
    model, fresh, unused = load_pretrained(auto, path, args, config=config, **options)
    body = {name for name in fresh if name.startswith(f"{model.base_model_prefix}.") and ".pooler." not in name}
    require(not body, f"{path} has no trained {min(body, default='')}: its weights do not fit its config.json")
    return model, fresh, f"{path} has no trained {max(fresh, default='')} (set aside: {sorted(unused, key=len)[:4]})"


def fingerprint(path: str, args: Args) -> str:
    """A digest of a model's weights, an adapter's base included, and then one of its local config and tokenizer."""
    weights, settings = hashlib.sha256(), hashlib.sha256()
    for i, source in enumerate(lineage(path, args)):
        config = "adapter_config.json" if i else "config.json"
        folder = Path(transformers.utils.cached_file(source, config, revision=hub(source, args)["revision"])).parent
        for file in sorted(folder.glob("*model*.safetensors")) or sorted(folder.glob("*model*.bin")):
            with file.open("rb") as stream:
                hashlib.file_digest(stream, lambda: weights)
        for file in sorted(Path(source).glob("*")):
            if file.name.endswith(("config.json", "tokenizer.json", ".jinja")):
                settings.update(file.read_bytes())
    return weights.hexdigest() + settings.hexdigest()


def placed(model: Model, args: Args) -> Model:
    for name, module in list(model.named_modules()):
        if isinstance(module, transformers.activations.NewGELUActivation):  # GPT-2's: torch has it as one operation
            model.set_submodule(name, nn.GELU("tanh"))
        if hasattr(module, "support_avx512bf16_for_cpu"):  # bitsandbytes would repack 4-bit weights for inference only
            module.support_avx512bf16_for_cpu = False
    if device().type == "cpu" and not args.compile:
        speed_up_linear_layers(model)
    return model if args.fsdp or args.load_in_4bit or args.load_in_8bit else model.to(device())  # FSDP moves its shards


def add_lora(model: Model, args: Args, **options: Any) -> Any:
    """This changes the model in place. The wrapper that comes back saves and merges the adapter."""
    source = args.model_name_or_path
    model.name_or_path = os.path.abspath(source) if os.path.isdir(source) else source  # a saved adapter records it
    options |= {"r": args.lora_r, "lora_alpha": args.lora_alpha, "fan_in_fan_out": model.config.model_type == "gpt2"}
    with explained("cannot add LoRA (install peft, and check --lora_target_modules)"):
        import peft

        config = peft.LoraConfig(target_modules=list(args.lora_target_modules) or "all-linear", **options)
        return peft.get_peft_model(model, config, revision=args.model_revision)


def make_trainable(model: Model, args: Args, **lora_options: Any) -> Model:
    source = args.model_name_or_path
    if getattr(model, "is_quantized", False) and hasattr(load_config(source, args), "quantization_config"):
        fail(f"{source} is stored quantised, so the result could not be saved: give the unquantised model")
    if args.use_peft:
        add_lora(model, args, **lora_options)
        require_mergeable(model)
        for weight in trainable(model).values():
            weight.data = weight.data.to(trained_dtype(args))
    if args.gradient_checkpointing:  # transformers' own switch needs training mode, which turns dropout on
        for block in blocks(model):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    if WORLD == 1:
        keep_gradient(model.get_input_embeddings())
        keep_gradient(model.get_output_embeddings())
    return model.eval()


@torch.no_grad()
def can_fuse_head(lm: Model, softcap: float | None) -> bool:
    """Whether the model's logits are a linear head and perhaps a soft cap, which is all that the kernel computes."""
    if lm.base_model is lm:  # as in Llama 4, whose hidden states cannot be had apart from its logits
        return False
    head, ids = lm.get_output_embeddings(), torch.tensor([[1, 2, 3, 0]], device=lm.device)
    attention = lm.config._attn_implementation
    lm.set_attn_implementation("eager")  # flash attention runs neither in fp32 nor on a CPU
    logits, own = head(lm.base_model(ids).last_hidden_state), lm(ids).logits
    lm.set_attn_implementation(attention)
    logits = torch.tanh(logits / softcap) * softcap if softcap else logits
    return type(head) is nn.Linear and torch.allclose(logits.float(), own.float(), rtol=1e-4, atol=1e-5)


def trainable(model: nn.Module) -> Tensors:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def blocks(model: nn.Module) -> nn.ModuleList:
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]  # the largest is its layers
    return max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=nn.ModuleList())


def save_lm(lm: Model, tokenizer: Tokenizer, generation: GenerationConfig, args: Args, folder: Path) -> list[str]:
    """Save a model that plain transformers loads, and return the names of its files."""
    weights = on_host(trainable(lm)) if args.use_peft or args.fsdp else None
    if RANK > 0:
        return []
    with staged(folder, args) as stage:
        if weights:  # put them into a fresh copy, which is neither sharded nor quantised
            lm = load_lm(args.model_name_or_path, args, dtype=trained_dtype(args))
            adapted = add_lora(lm, args, task_type="CAUSAL_LM") if args.use_peft else None
            assert not lm.load_state_dict(weights, strict=False).unexpected_keys
            if adapted:  # save the adapter on its own, and then merge it
                adapted.save_pretrained(stage / "adapter", save_embedding_layers=False)
                tokenizer.save_pretrained(stage / "adapter")
                lm = adapted.merge_and_unload()
        lm.save_pretrained(stage)
        tokenizer.save_pretrained(stage)
        generation.to_json_file(stage / "generation_config.json")
        return os.listdir(stage)


@contextmanager
def staged(folder: Path, args: Args) -> Iterator[Path]:
    """Write files aside and then move them into the folder, so that a kill or a full disk leaves none half written."""
    advice = f"cannot save in {folder}. Once that is fixed, {how_to_resume(args)}"
    with explained(advice), tempfile.TemporaryDirectory(dir=Path(args.output_dir, SCRATCH)) as stage:
        yield Path(stage)
        files = filter(Path.is_file, Path(stage).rglob("*"))
        for path in sorted(files, key=lambda path: path.name.startswith("model")):  # weights last: they mark success
            with path.open("rb+") as file:
                os.fsync(file.fileno())
            target = folder / path.relative_to(stage)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)


def hub_repository(args: Args) -> str:
    name = args.hub_model_id or Path(args.output_dir).resolve().name
    with explained("--push_to_hub needs a valid --hub_model_id and a token with write access (hf auth login)"):
        name = huggingface_hub.create_repo(name, private=True, exist_ok=True).repo_id
        huggingface_hub.auth_check(name, write=True)  # if the repository exists, a read-only token gets this far
    return name


def push(model_files: list, args: Args) -> None:
    """Upload the model, its metrics and a card. args.yaml and the adapter stay, as they can hold local paths."""
    folder, base = Path(args.output_dir), None if os.path.isdir(args.model_name_or_path) else args.model_name_or_path
    if not (folder / "README.md").exists():
        header = huggingface_hub.ModelCardData(base_model=base, library_name="transformers", tags=["plain-rlhf"])
        settings = {name: x for name, x in asdict(args).items() if not re.search("path|name|dir|preprocess|fn", name)}
        text = f"---\n{header}\n---\n\nTrained with plain-rlhf's `{SCRIPT}.py`:\n\n    {json.dumps(settings)}\n"
        (folder / "README.md").write_text(text)
    names = [*model_files, "additional_chat_templates/*.jinja", "README.md", "metrics.jsonl"]
    with explained(f"the upload failed, but the model is safe in {folder}"):
        huggingface_hub.upload_folder(repo_id=hub_repository(args), folder_path=folder, allow_patterns=names)


# Devices, processes and micro-batches

RANK, WORLD = int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))


@cache
def device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.getenv("LOCAL_RANK", 0)))
    return torch.device("mps" if torch.backends.mps.is_available() and WORLD == 1 else "cpu")


def tensor(values: Any) -> Tensor:
    """Copy Python numbers to the device, without waiting for the GPU."""
    return torch.tensor(values, device="cpu").to(device(), non_blocking=device().type == "cuda")


def pad(rows: list[Ids], filler: int = 0) -> Tensor:
    width = max(map(len, rows))
    return tensor([row + [filler] * (width - len(row)) for row in rows])


def autocast(args: Args) -> torch.autocast:
    return torch.autocast(device().type, torch.bfloat16, enabled=args.dtype == "bfloat16")


def on_main(work: Callable) -> Any:
    """Do the work in the first process, and hand its result to all."""
    results = [None]
    try:
        results = [work() if RANK == 0 else None]
    finally:
        if WORLD > 1:
            dist.broadcast_object_list(results)
    if results[0] is None:
        sys.exit()  # the first process has failed, and says why. An error here would make torchrun end it too soon
    return results[0]


def mean_over_processes(x: Tensor) -> Tensor:
    if WORLD > 1:
        dist.all_reduce(x)
    return x / WORLD


def token_bytes(model: Model, args: Args) -> int:
    """Roughly what one token's activations take until backward, from the widths of the linear layers."""
    widths = sum(x.in_features + x.out_features for x in model.base_model.modules() if isinstance(x, nn.Linear))
    widths += sum(x.nx + x.nf for x in model.base_model.modules() if isinstance(x, transformers.Conv1D))
    return widths * (6 if args.dtype == "float32" else 3)


def free_bytes(models: list, args: Args) -> int:
    """GPU memory left after weights, gradients, Adam's state and casts. From the total, so that processes agree."""
    held = sum(p.nbytes + 14 * p.numel() if p.requires_grad else p.nbytes for p in nn.ModuleList(models).parameters())
    total = torch.cuda.get_device_properties(device()).total_memory
    return int(0.85 * total - (held / WORLD if args.fsdp else held))


def tokens_per_pass(args: Args, trained: list[Model], frozen: Any = ()) -> int:
    """The most tokens in a micro-batch. A CPU gains nothing from larger ones."""
    if tokens := args.micro_batch_tokens or {"cpu": 512, "mps": 4096}.get(device().type):
        return tokens
    fitting = free_bytes([*trained, *frozen], args) // sum(token_bytes(model, args) for model in trained)
    return min(max(512, fitting), 16384)


def micro_batches(sizes: dict, budget: int) -> list[tuple]:
    """This process's micro-batches of similar rows, each with a loss weight that undoes the mean over processes."""
    rows, parts = sorted(sizes, key=lambda row: -sizes[row]), []
    filler = (rows[-1:], 0)  # all processes must run equally many micro-batches, so one may have the weight 0
    while rows:
        count = max(1, min(budget // sizes[rows[0]], math.ceil(len(sizes) / WORLD)))
        parts.append((rows[:count], WORLD))
        del rows[:count]
    return (parts + [filler] * (-len(parts) % WORLD))[RANK::WORLD]


def infer(work: Callable, sizes: list[int], budget: int, args: Args) -> list[Tensor]:
    """Run `work` on micro-batches of row numbers. Every process gets its tensors for all rows, in the rows' order."""
    results: list[Tensor] = []
    for rows, weight in micro_batches(dict(enumerate(sizes)), budget):
        with torch.no_grad(), autocast(args), torch.compiler.set_stance("force_eager"):  # only training is compiled
            outputs = work(rows)
        results = results or [output.new_zeros(len(sizes), *output.shape[1:]) for output in outputs]
        if weight:
            for result, output in zip(results, outputs):
                result[tensor(rows)] = output
    if WORLD > 1:
        for result in results:
            dist.all_reduce(result)
    return results


def distribute(root: nn.Module, models: list[Model], args: Args) -> None:
    """Compile and shard the layers, as asked. The output head belongs to the root, so it is whole in its forward."""
    layers = [layer for model in models for layer in blocks(model)]
    if args.compile:
        for layer in layers:
            layer.compile(dynamic=True)
    if args.fsdp:  # it makes the casts to bf16: autocast would keep a cast copy of every whole layer
        dtypes = (torch.bfloat16, torch.float32) if args.dtype == "bfloat16" else (None, None)
        mesh = dist.init_device_mesh(device().type, (WORLD,))
        for part in [*layers, root]:
            fsdp.fully_shard(part, mesh=mesh, reshard_after_forward=True, mp_policy=fsdp.MixedPrecisionPolicy(*dtypes))


def unsharded(x: Tensor) -> Tensor:
    return x.full_tensor() if isinstance(x, DTensor) else x


def on_host(tensors: Tensors) -> Tensors:
    """Every process helps to gather the tensors, one at a time, and the first keeps them."""
    wholes = ((name, unsharded(x.detach())) for name, x in tensors.items())
    return {name: x.cpu().contiguous() for name, x in wholes if RANK == 0}


# The run: its optimiser, checkpoint and logs


def learning_rate(step: int, total_steps: int, args: Args) -> float:
    """Steps count from 1. transformers' schedules would spend the first step of a warm-up at learning rate 0."""
    if step <= args.warmup_steps:
        return args.learning_rate * (step / args.warmup_steps)
    progress = (step - 1 - args.warmup_steps) / (total_steps - args.warmup_steps)
    decay = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return args.learning_rate * decay[args.lr_scheduler_type]


def clip_gradient(model: nn.Module, args: Args) -> float:
    norm = unsharded(nn.utils.clip_grad_norm_(model.parameters(), args.max_grad_norm or math.inf)).item()
    require(math.isfinite(norm), "the gradient is not finite: lower --learning_rate, or use --dtype float32")
    return norm  # as it was before clipping


def save_checkpoint(run: "Run") -> None:
    tensors: Tensors = {}
    for name, p in run.weights.items():
        tensors |= on_host({f"{name}/{key}": x for key, x in {"weight": p, **run.optimizer.state[p]}.items()})
    if RANK == 0:
        metadata = {"format_version": "1", "step": str(run.state["step"]), "state": json.dumps(run.state)}
        with staged(run.folder, run.args) as stage:
            safetensors.torch.save_file(tensors, stage / CHECKPOINT, metadata)


def saved_state(args: Args) -> dict:
    """What the checkpoint holds beside its tensors. It has no `version` if the first release began the run."""
    if not (path := Path(args.output_dir, CHECKPOINT)).exists():
        return {"step": 0, "version": "0.3", "elapsed": 0.0}
    with explained(f"cannot resume from {path}"), safetensors.safe_open(path, "pt") as file:
        require(file.metadata()["format_version"] == "1", f"{path} needs a later release of this script")
        return json.loads(file.metadata()["state"]) | {"step": int(file.metadata()["step"])}


@torch.no_grad()
def load_checkpoint(run: "Run") -> None:
    for full_name, saved in safetensors.torch.load_file(run.folder / CHECKPOINT).items():
        name, key = full_name.split("/")
        p, x = run.weights[name], saved.to(device(), copy=True)
        if isinstance(p, DTensor) and key != "step":
            x = distribute_tensor(x, p.device_mesh, p.placements)
        run.optimizer.state[p][key] = x
    for p in run.weights.values():
        p.copy_(run.optimizer.state[p].pop("weight"))


def checked_state(data: Data, args: Args) -> dict:
    """The saved state, with digests of all that the run reads. Older checkpoints lack some, or their second halves."""
    state, split = saved_state(args), json.dumps([len(data.train), data.train[0]["ids"], data.eval[:]])
    digests = {flag: fingerprint(path, args) for flag, path in asdict(args).items() if flag.endswith("_path") and path}
    digests |= {"data": data.digest, "split": hashlib.sha256(split.encode()).hexdigest()}
    for key, digest in digests.items():
        name = DATA_NAMES.get(key) or f"--{key} {getattr(args, key)}"
        require(digest.startswith(state.get(key, "")), f"cannot resume: {name} has changed since the checkpoint")
    return state | digests


class Run:
    """Counts the steps, logs each one, and saves when that is due. Only the first process writes."""

    def __init__(self, model: Any, data: Data, steps: int, budget: int, save: Callable, args: Args) -> None:
        require(steps or data.eval, "nothing to train, and no rows to evaluate on: see --eval_samples")
        self.args, self.folder, self.tokens_per_pass, self.save_model = args, Path(args.output_dir), budget, save
        self.total_steps = min(steps, 3) if args.sanity_check else steps
        self.model, self.weights = model, trainable(model)
        matrices = {"params": [p for p in self.weights.values() if p.ndim > 1], "weight_decay": args.weight_decay}
        others = {"params": [p for p in self.weights.values() if p.ndim <= 1], "weight_decay": 0.0}
        self.optimizer = torch.optim.AdamW([matrices, others], lr=0.0, eps=args.adam_epsilon, fused=True)
        if WORLD > 1 and not args.fsdp:  # without the option, DDP keeps a second copy of the gradients
            self.model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

        self.state = on_main(lambda: checked_state(data, args))
        self.step = self.state["step"]
        require(self.step <= self.total_steps, f"the checkpoint is already at step {self.step}: make the run longer")
        if self.step:
            load_checkpoint(self)

        self.metrics: dict = {}  # of the current step
        self.at_end, self.tensorboard, self.wandb, self.stopping = ExitStack(), None, None, False
        if RANK == 0:
            self.open_logs(args)
        self.began = time.perf_counter() - self.state["elapsed"]
        say(f"At step {self.step}/{self.total_steps} in {self.folder}, on {device()}, {budget} tokens per micro-batch")

    def open_logs(self, args: Args) -> None:
        with staged(self.folder, args) as stage:
            (stage / "args.yaml").write_text(yaml.safe_dump(asdict(args) | {"resume": False}, sort_keys=False))
            for name in ("metrics.jsonl", "samples.jsonl"):  # keep the whole lines, up to the checkpoint's step
                path = self.folder / name
                records = map(parsed, path.read_bytes().splitlines() if self.step and path.exists() else [])
                kept = [record for record in records if isinstance(record, dict) and record["step"] <= self.step]
                (stage / name).write_text("".join(f"{json.dumps(record)}\n" for record in kept))
        if "tensorboard" in args.report_to:
            with explained("--report_to tensorboard needs the package"):
                from torch.utils.tensorboard import SummaryWriter

            writer = SummaryWriter(self.folder / "tensorboard", purge_step=self.step + 1)
            self.tensorboard = self.at_end.enter_context(writer)
        if "wandb" in args.report_to:
            if not (run_id := self.folder / "wandb_run_id").exists():
                run_id.write_text(uuid.uuid4().hex)
            options: dict = {"name": self.folder.name, "dir": self.folder, "config": asdict(args), "resume": "allow"}
            with explained("--report_to wandb needs the package, and `wandb login` or WANDB_MODE=offline"):
                import wandb

                run = wandb.init(project=os.getenv("WANDB_PROJECT", "plain-rlhf"), id=run_id.read_text(), **options)
            run.define_metric("*", step_metric="step")  # on its own axis, W&B drops the steps that a resume repeats
            self.wandb = self.at_end.enter_context(run)

    def steps(self) -> Iterator[int]:
        """The steps that remain, counted from 1, each at its learning rate."""
        signals = [signal.SIGTERM, signal.SIGINT]
        if os.name == "posix" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup must keep working
            signals.append(signal.SIGHUP)
        with self.at_end:
            if self.step:
                self.export()  # in case that was what failed
            elif not self.total_steps:
                self.log_metrics()  # of an evaluation without training
            with suppress(ValueError):  # only the main thread can take signals
                for number in signals:
                    self.at_end.callback(signal.signal, number, signal.signal(number, self.stop_soon))
            for _ in trange(self.step, self.total_steps, leave=False, disable=RANK > 0 or None):  # None: on a terminal
                self.step += 1
                for group in self.optimizer.param_groups:
                    group["lr"] = learning_rate(self.step, self.total_steps, self.args)
                yield self.step
        del self.model  # DDP can deadlock if it outlives its process group

    def stop_soon(self, *_: Any) -> None:
        self.stopping = True
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C does not wait

    def micro_batches(self, sizes: dict) -> Iterator[tuple]:
        parts = micro_batches(sizes, self.tokens_per_pass)
        for part in parts:
            self.model.require_backward_grad_sync = part is parts[-1]  # DDP exchanges gradients after the last one
            yield part

    def due(self, every: int) -> bool:
        return self.step == self.total_steps or (every > 0 and self.step % every == 0)

    def end_step(self) -> None:
        args = self.args
        self.log_metrics()
        self.state["snapshot"] = args.export_steps > 0 and self.step % args.export_steps == 0
        stopping = mean_over_processes(tensor(float(self.stopping))) > 0 and self.step < self.total_steps
        if stopping or (args.save_steps and self.due(args.save_steps)):
            save_checkpoint(self)
        self.export()
        if stopping:
            sys.exit(f"Stopped after step {self.step}: {how_to_resume(args)}" if RANK == 0 else 0)

    def export(self) -> None:
        args, base = self.args, self.args.model_name_or_path
        if args.use_peft and self.due(args.export_steps):  # the base is read again, to merge the adapter into it
            is_same = on_main(lambda: fingerprint(base, args)) == self.state["model_name_or_path"]
            require(is_same, f"--model_name_or_path {base} has changed during the run. Restore it, then --resume")
        if self.state.get("snapshot"):
            self.save_model(self.folder / f"step-{self.step}")
        if self.step == self.total_steps:
            files = self.save_model(self.folder)
            say(f"Saved to {self.folder}")
            if args.push_to_hub and RANK == 0:
                push(files, args)

    def append(self, name: str, records: list[dict]) -> None:
        if RANK == 0:
            with explained(f"cannot write {self.folder / name}"), open(self.folder / name, "a") as file:
                file.writelines(json.dumps({"step": self.step} | record) + "\n" for record in records)

    def log_metrics(self) -> None:
        elapsed = self.state["elapsed"] = time.perf_counter() - self.began
        metrics = {"elapsed": elapsed, "learning_rate": self.optimizer.param_groups[0]["lr"]} | self.metrics
        self.metrics, self.state["step"] = {}, self.step  # the last whole step
        self.append("metrics.jsonl", [metrics])
        if self.tensorboard:
            for name, value in metrics.items():
                self.tensorboard.add_scalar(name, value, self.step)
            self.tensorboard.flush()
        if self.wandb:
            self.wandb.log(metrics | {"step": self.step})

        shown = {name: f"{value:.4g}" for name, value in metrics.items() if re.match(SHOWN, name)}
        left = tqdm.format_interval(elapsed * (self.total_steps - self.step) / max(1, self.step))
        say(f"step {self.step}/{self.total_steps}, {left} left: {', '.join(map(' '.join, shown.items()))}")
        first = self.state.setdefault("first", shown)
        if self.step == self.total_steps > 0:
            say(f"Finished in {tqdm.format_interval(elapsed)}. At the start -> at the end:")
            for name, value in shown.items():
                say(f"  {name:<26}{first.get(name.replace('eval/', 'initial/'), 'not measured'):>12} -> {value}")

    def log_samples(self, samples: list[dict]) -> None:
        self.append("samples.jsonl", samples)
        for sample in samples[:4]:
            say("  " + " | ".join(x[-200:] if isinstance(x, str) else f"{name} {x:.4g}" for name, x in sample.items()))
        if self.tensorboard:
            self.tensorboard.add_text("samples", f"    {json.dumps(samples[:6])}", self.step)  # indented: not Markdown
        if self.wandb:
            import wandb

            self.wandb.log({"samples": wandb.Table([*samples[0]], [[*x.values()] for x in samples])}, commit=False)


# Messages, flags and start-up

CHECKPOINT = "checkpoint.safetensors"
SCRATCH = ".scratch"  # in --output_dir: for the tokens, and for files while they are written
DATA_NAMES = {"data": "--dataset_name", "split": "the validation split, --eval_dataset_name or the tokenizer"}
FREE_ON_RESUME = {"output_dir", "resume", "micro_batch_tokens", "fsdp", "gradient_checkpointing", "compile"}
FREE_ON_RESUME |= {"save_steps", "eval_steps", "export_steps", "report_to", "push_to_hub", "hub_model_id"}
FREE_ON_RESUME |= {"dataset_num_proc", "attn_implementation"}


def printable(text: str) -> str:
    """Control characters in the data must not act on the terminal, so they are escaped."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def say(message: str) -> None:
    if RANK == 0:
        try:
            with tqdm.external_write_mode():
                print(printable(message), flush=True)
        except UnicodeEncodeError:
            say(ascii(message)[1:-1])
        except OSError:  # a closed pipe must not end the run
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def fail(message: str) -> NoReturn:
    sys.exit(f"error: {printable(message)}")


def require(condition: object, message: str) -> None:
    if not condition:
        fail(message)


@contextmanager
def explained(context: str) -> Iterator[None]:
    """Turn a library's complaint into one line. What looks like a bug keeps its traceback."""
    try:
        yield
    except (NameError, AttributeError, TypeError, LookupError, AssertionError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        fail(f"{context}: {type(error).__name__}: {' '.join(str(error).split()):.400}")


def how_to_resume(args: Args) -> str:
    return f'continue with --config "{args.output_dir}/args.yaml" --resume'


def read_config(args: Args) -> dict:
    """The values in --config. They keep their spelling: YAML would turn 007 into 7, and `no` into False."""
    if not args.config:
        return {}
    path, values = Path(args.config), {}
    with explained(f"cannot read --config {path}"):
        data = path.read_bytes()
        typed, spelt = yaml.safe_load(data) or {}, yaml.load(data, yaml.BaseLoader)
    require(isinstance(typed, dict), f"--config {path} must have lines of NAME: VALUE")
    for key, value in typed.items():
        name = str(key).lstrip("-").replace("-", "_")
        require(name in asdict(args), f"unknown key {key} in {path}: see --help, and docs/trl.md for TRL's flags")
        values[name] = value if value is None or isinstance(getattr(args, name), bool) else spelt[key]
    require(len(values) == len(getattr(yaml.compose(data), "value", [])), f"a key appears twice in {path}")
    if args.resume and path.name == "args.yaml" and {CHECKPOINT, "metrics.jsonl"} & set(os.listdir(path.parent)):
        values["output_dir"] = path.parent  # a run continues where it is now, even if it was copied or moved
    return values


def as_flags(values: dict) -> list:
    flags = []
    for name, value in values.items():
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list | tuple):
            flags += [f"--{name}", *map(str, value)]
        elif value is not None or getattr(Args, name) is None:
            flags.append(f"--{name}={value}")
    return flags


def check_flags(args: Args) -> None:
    for name, value in asdict(args).items():
        if type(value) in (int, float):
            require(value > 0 or name not in POSITIVE, f"--{name} must be above 0, not {value}")
            require(math.isfinite(value) and (value >= 0 or "score" in name), f"--{name} cannot be {value}")
    require(args.model_name_or_path and args.dataset_name, "give --model_name_or_path and --dataset_name, or --config")
    require(all(re.fullmatch(".+=.+", pair) for pair in args.columns), "--columns takes pairs NEW=OLD")
    require(args.output_dir or not args.resume, "--resume needs --output_dir")
    if args.load_in_4bit or args.load_in_8bit:
        require(args.load_in_4bit != args.load_in_8bit, "give --load_in_4bit or --load_in_8bit, not both")
        require(args.use_peft and not args.fsdp, "quantised weights need --use_peft, and no --fsdp")
    require(not args.fsdp or WORLD > 1, "--fsdp needs several processes: start with torchrun --nproc-per-node N")


def take_folder(args: Args, at_exit: ExitStack) -> str:
    """Check and lock the output folder, and clear what a kill has left in it. The lock ends with the process."""
    folder = Path(args.output_dir)
    if not folder.exists():  # then a refused start leaves no folder behind
        at_exit.callback(lambda: shutil.rmtree(folder) if [*folder.glob("*")] == [folder / ".lock"] else None)
    if {path.name for path in folder.glob("*")} - {".lock", SCRATCH, "args.yaml.partial"}:
        require(args.resume, f"{folder} is not empty: add --resume to continue its run, or choose another --output_dir")
        require((folder / "args.yaml").exists(), f"{folder} holds no run to resume")
        if any(folder.glob("model*.safetensors")) and not (folder / CHECKPOINT).exists():
            fail(f"{folder} holds a finished model and no checkpoint: choose another --output_dir")
        saved = asdict(parse(["--config", f"{folder}/args.yaml"])).items()
        free = FREE_ON_RESUME | RUN_LENGTH if args.lr_scheduler_type == "constant" else FREE_ON_RESUME
        changed = [f"--{flag} (was {old})" for flag, old in saved if flag not in free and getattr(args, flag) != old]
        require(not changed, f"--resume would change {', '.join(changed)}. To keep them, {how_to_resume(args)}")
    if args.push_to_hub:
        hub_repository(args)  # a missing token shows now, not after training
    with explained(f"cannot write to {folder}, or another run is using it"):
        at_exit.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
        at_exit.callback(shutil.rmtree, folder / SCRATCH, ignore_errors=True)
        shutil.rmtree(folder / SCRATCH, ignore_errors=True)
        (folder / SCRATCH).mkdir()
    return args.output_dir


@contextmanager
def launch(args: Args) -> Iterator[Args]:
    """Resolve and check the flags, join the other processes, and take the output folder."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages: a fresh CPU tensor takes far fewer page faults
    args = parse(as_flags({name: value for name, value in asdict(args).items() if value != getattr(Args, name)}))
    check_flags(args)
    if args.sanity_check:
        say("This is only a --sanity_check, also if resumed. Start the real run in another --output_dir")
        args.batch_size = min(args.batch_size, max(8, getattr(args, "num_mini_batches", 1)))
        args.eval_samples, args.report_to, args.push_to_hub = min(args.eval_samples, 8), (), False
    has_bf16 = device().type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    args.dtype = args.dtype or ("bfloat16" if has_bf16 else "float32")
    args.output_dir = args.output_dir or f"runs/{SCRIPT}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    if args.dtype == "bfloat16-pure" and 0 < args.learning_rate < 2e-5:
        say("warning: bf16 weights round away most updates at this --learning_rate: use --dtype bfloat16")
    transformers.logging.set_verbosity_error()
    if RANK > 0 or not os.isatty(2):
        transformers.logging.disable_progress_bar()
        datasets.disable_progress_bars()
    if device().type == "cuda":
        torch.cuda.set_device(device())
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans again for each shape, and ours change all the time
        if args.dtype == "float32":  # SDPA has no fused kernel for grouped queries in fp32, so have the keys repeated
            transformers.integrations.sdpa_attention.use_gqa_in_sdpa = lambda *_: False
    if WORLD > 1:  # the timeout is long because the others wait while the first process prepares the data
        dist.init_process_group("nccl" if device().type == "cuda" else "gloo", timeout=timedelta(hours=2))
    with ExitStack() as at_exit:
        args.output_dir = on_main(lambda: take_folder(args, at_exit))
        try:
            yield args
        except torch.OutOfMemoryError:
            fail("out of GPU memory: lower --micro_batch_tokens, or try --gradient_checkpointing, --use_peft or --fsdp")
    if WORLD > 1:
        dist.destroy_process_group()


def cli() -> None:
    torch.set_flush_denormal(True)  # sharp attention gives gradients below 1e-38, on which Intel CPUs are slow
    main(parse(sys.argv[1:]))


if __name__ == "__main__":
    cli()
