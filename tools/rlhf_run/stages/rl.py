"""What the models of ppo.py and grpo.py have in common, and what they log about their responses."""

from collections import UserList, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from statistics import mean, stdev
from typing import Any

import numpy as np
import transformers
from torch import Tensor
from torch.distributed import fsdp

from ..data.held_out import load_data
from ..data.prompts import PROMPT_LAYOUT, Prompt, encode_prompt
from ..data.tokenizer import Text
from ..devices import tensor
from ..flags import Args
from ..messages import require, say
from ..models.loading import place
from ..models.reference import Reference
from ..models.reward_functions import RewardFunction
from ..models.reward_models import RewardModel
from ..models.sampling import Episode, KVCache, Rounds, Sampler, choose_stop_ids, has_adaptive_rope, sample_all
from ..pretrained import context_length
from ..run.batches import infer, micro_batches
from ..run.processes import in_all_processes, max_over_processes, on_main
from ..run.steps import Run
from .base import Stage
from .scores import Scorer


class RLStage(Stage):
    policy: Sampler
    examples = 16  # responses of a batch that go to train_samples.jsonl

    def surround(self, policy: Sampler, sources: list, splits: dict | None = None) -> None:
        """Add the reference, the scorers and the prompts to a policy that was loaded from `sources`."""
        lm, tokenizer, args = policy.lm, self.tokenizer, self.args
        self.policy = self.trained = policy
        self.gap = tensor(0.0)  # the widest between sampling and training, in any micro-batch of a step's first update
        reward_fn = RewardFunction(args.reward_fn) if args.reward_fn else None
        has_attention = any(isinstance(layer, transformers.DynamicLayer) for layer in KVCache(lm.config).layers)
        is_supported = has_attention and lm._supports_default_dynamic_cache()
        require(is_supported, f"cannot sample a {lm.config.model_type} model, which has no usual KV cache")
        self.stop_ids = choose_stop_ids(lm, tokenizer, args)
        self.reference = Reference(policy, tokenizer, args)
        context = min(context_length(x.model.config, tokenizer) for x in sources + self.reference.sources)
        room = context - args.response_length
        require(room > 0, f"--response_length must be below the context of {context} tokens")
        judge = place(RewardModel(args.reward_model_path, tokenizer, args), args) if args.reward_model_path else None
        self.sources = [*sources, *self.reference.sources, tokenizer, *filter(None, [judge])]
        self.scorer = Scorer(judge, reward_fn, self.script, lm, tokenizer, self.stop_ids.tolist())

        limit, wanted = min(args.max_prompt_length or room, room), reward_fn.wanted if reward_fn else set()
        encode = partial(encode_prompt, tokenizer, lm.config, limit, wanted, args)
        data = self.data = on_main(load_data, encode, PROMPT_LAYOUT, args, splits)
        say(f"First prompt: {tokenizer.hf.decode(list(data.rows[0].ids))}⟦the response goes here⟧")
        if reward_fn:
            reward_fn.columns = {name for row in data.rows + data.held_out for name in row.columns}

        place(policy, args)
        for method in ("sample", "cache_sizes"):
            fsdp.register_fsdp_forward_method(policy, method)
        self.rounds = Rounds(policy, args)
        longest = self.rounds.bytes_for(max(len(row.ids) for row in data.rows) + args.response_length)
        say(f"The memory for sampling holds {max(1, self.rounds.room // longest)} responses to the longest prompt")

    def join(self, run: Run) -> None:
        super().join(run)
        self.reference.join(run)

    def sample(self, prompts: list[Prompt], copies: int, step: int) -> tuple[list[Text], Tensor, Tensor]:
        with self.run.timed("sample"):
            return sample_all(self.policy, self.rounds, draw_episodes(prompts, copies, step, self.args), self.stop_ids)

    def score(self, prompts: list[Prompt], texts: list[Text]) -> tuple[Tensor, list[dict]]:
        with self.run.timed("score"):
            return self.scorer.score(self.run, prompts, texts)

    def batches(self, texts: list[Text], rows: Iterable[int]) -> list[tuple[list[int], int]]:
        return micro_batches({i: len(texts[i].ids) for i in rows}, self.run.max_tokens)

    def split(self, texts: list[Text], rows: Iterable[int]) -> Iterator[list[int]]:
        """This process's micro-batches of these rows of the batch, as lists of their numbers."""
        return self.run.each(self.batches(texts, rows))

    def measure(self, model: Callable, texts: list[Text], mask: Tensor) -> Tensor:
        """A model's number at each response token, (B, T), in micro-batches and without gradients."""
        parts = self.batches(texts, range(len(texts)))
        with self.run.timed("reference") if model == self.reference.logprobs else nullcontext():
            return infer(
                lambda part: [model(UserList(texts[i] for i in part), mask[part])], parts, len(texts), self.args
            )[0]

    def record_policy(self, run: Run, ratio: Tensor, entropy: Tensor, mask: Tensor, is_clipped: Tensor) -> None:
        """Means per token, however the loss weighs the tokens."""
        terms = {"val/ratio": ratio, "policy/approxkl_avg": ratio.log() ** 2 / 2, "policy/clipfrac_avg": is_clipped}
        if not run.is_updated:  # so the ratio differs from 1 only by rounding
            terms["policy/logprob_gap"] = ratio.log().abs()
            self.gap = self.gap.maximum(terms["policy/logprob_gap"].detach().sum() / mask.sum())
        run.record(terms | {"policy/entropy_avg": entropy}, mask)

    def check_update(self) -> None:
        """Where log-probs in sampling are not those of training, the ratio is wrong, and so is the gradient."""
        gap, self.gap = max_over_processes(self.gap).item(), tensor(0.0)
        is_exact = self.args.dtype == "float32" and not self.args.load_in_8bit
        has_long_rope = has_adaptive_rope(self.policy.lm)  # such a model can have a real gap
        limit = 0.03 if is_exact else 0.1 if has_long_rope else 1
        problem = f"log-probs in sampling and in training differ by {gap:.2g}, but both must use one distribution"
        advice = ". With long RoPE, start anew with a lower --max_prompt_length" if has_long_rope else ""
        with in_all_processes():
            require(not gap > limit, problem + advice)
        if gap > 0.1 and not self.run.state.get("has_wide_gap"):  # bf16 alone gives up to about 0.05
            self.run.state["has_wide_gap"] = True
            say(f"warning: {problem}. If that is rounding, --dtype float32 avoids it")

    def summarise(self, run: Run, rollout: Any, prefix: str) -> dict:
        """Means per response. Those of an evaluation are also written to samples.jsonl."""
        if prefix == "objective":
            run.examples = with_kl(rollout)[: self.examples]
        else:
            run.write("samples.jsonl", with_kl(rollout), show=4)
        terms = self.terms(rollout) | ({} if prefix == "objective" else prompt_terms(rollout.samples))
        return {f"{prefix}/{name}": x.float().mean().item() for name, x in terms.items()}

    def terms(self, rollout: Any) -> dict[str, Tensor]:
        """`kl` and `entropy` are sums over a response's sampled tokens, so `kl` can be negative by chance."""
        is_scored = tensor([x["score"] is not None for x in rollout.samples])
        scores = tensor([x["score"] for x in rollout.samples if x["score"] is not None])
        terms = {"scores": scores, "score_std": scores.std(correction=0), "unscored": ~is_scored}
        if rollout.ref_logprobs is not None:
            terms["kl"] = (rollout.logprobs - rollout.ref_logprobs).sum(1)
        terms |= {"entropy": -rollout.logprobs.sum(1), "response_length": rollout.mask.sum(1)}
        terms["stop_rate"] = tensor([x["stopped"] for x in rollout.samples])
        return terms | part_values(rollout.samples)


def draw_episodes(rows: list[Prompt], copies: int, step: int, args: Args) -> list[Episode]:
    """All that is random in an episode is a function of (seed, step, row), so a resumed run repeats it exactly."""
    cut, shortest = getattr(args, "prompt_prefix_tokens", None), getattr(args, "min_response_length", None)
    episodes, temperature = [], None if step else args.eval_temperature
    for i, row in enumerate(rows):
        generators = [np.random.default_rng([args.seed, 1, step, i * copies + copy]) for copy in range(copies)]
        prefix = int(generators[0].integers(cut[0], cut[1] + 1)) if cut else None
        limit = int(generators[0].integers(shortest or args.response_length, args.response_length + 1))
        for generator in generators:
            uniforms = 1 - generator.random(args.response_length, np.float32)
            episodes.append(Episode(list(row.ids[:prefix]), limit, uniforms.tolist(), temperature))
    return episodes


def part_values(samples: list[dict]) -> dict[str, Tensor]:
    """Each scorer's, part's and logged column's numbers, where it has any, and the share that each part lacks."""
    values = defaultdict(list)
    for sample in samples:
        for name, x in sample.items():
            if name.startswith(("reward_", "extra/")) and isinstance(x, int | float):
                values[name].append(float(x))
            if name.startswith("reward_fn"):
                values[f"unscored/{name}"].append(float(x is None))
    return {name: tensor(x) for name, x in values.items()}


def prompt_terms(samples: list[dict]) -> dict[str, Tensor]:
    """Responses to one prompt are not independent, so the prompt is the unit of the standard error."""
    scores = defaultdict(list)
    for sample in samples:
        if sample["score"] is not None:
            scores[sample["prompt_id"]].append(sample["score"])
    terms = {"best_score": tensor([*map(max, scores.values())])}
    if len(scores) > 1:
        terms["scores_stderr"] = tensor(stdev(map(mean, scores.values())) / len(scores) ** 0.5)
    return terms


def with_kl(rollout: Any) -> list[dict]:
    if rollout.ref_logprobs is None:
        return rollout.samples
    kls = (rollout.logprobs - rollout.ref_logprobs).sum(1).tolist()
    return [sample | {"kl": round(kl, 4)} for sample, kl in zip(rollout.samples, kls)]
