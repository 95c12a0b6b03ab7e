"""The models of ppo.py."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.distributed import fsdp

from ..demo import DEMO, DEMO_PROMPTS
from ..devices import layers
from ..flags import Args, RLArgs
from ..messages import require, require_positive, say
from ..models.language import load_trained_lm
from ..models.loading import Loaded, add_lora, load_classifier
from ..models.policies import PPOPolicy
from ..models.reference import require_same_tokens
from ..pretrained import load_config
from .rl import RLStage


@dataclass
class Flags(RLArgs):
    demo: bool = field(default=False, metadata={"implies": DEMO})  # Teach distilgpt2 to write positive reviews.
    num_shared_layers: int = 0  # Freeze the embeddings and this many layers, and share them with the reference.
    prompt_prefix_tokens: tuple[int, int] | None = None  # MIN MAX: cut each text to a random length, as the prompt.
    min_response_length: int | None = None  # Make the length limit random, from this up to --response_length.

    def check_added(self) -> None:
        super().check_added()
        require_positive(self, "min_response_length")
        require_positive(self, "num_shared_layers", or_zero=True)
        shortest, longest = self.prompt_prefix_tokens or (1, 1)
        require(1 <= shortest <= longest, "--prompt_prefix_tokens MIN MAX needs 1 <= MIN <= MAX")
        require((self.min_response_length or 0) <= self.response_length, "--min_response_length > --response_length")
        is_whole = not (self.use_peft or self.fsdp)
        require(is_whole or not self.num_shared_layers, "--num_shared_layers rules out --use_peft and --fsdp")


class Models(RLStage):
    policy: PPOPolicy

    def __init__(self, script: Any, args: Args) -> None:
        super().__init__(script, args)
        self.tokenizer, loaded, self.save_model = load_trained_lm(args)
        lm, sources, critic = loaded.model, [loaded], None
        if args.value_model_path:
            sources.append(load_critic(args.value_model_path, args))
            require_same_tokens(sources[1], lm, self.tokenizer, args)
            critic = sources[1].model
        if args.num_shared_layers:  # freeze the embeddings (with a tied output head) and the first layers
            require(args.num_shared_layers < len(layers(lm)), f"--num_shared_layers must be below {len(layers(lm))}")
            embeddings = [module for module in lm.modules() if isinstance(module, nn.Embedding)]
            nn.ModuleList([*embeddings, *layers(lm)[: args.num_shared_layers]]).requires_grad_(False)
        splits = {"train": tuple({"prompt": x} for x in DEMO_PROMPTS)} if args.dataset_name == "built-in" else None
        self.surround(PPOPolicy(lm, args, critic), sources, splits)
        fsdp.register_fsdp_forward_method(self.policy, "values")

    def terms(self, rollout: Any) -> dict[str, Tensor]:
        terms, kl_coef = super().terms(rollout), self.run.metrics.get("objective/kl_coef", self.args.kl_coef)
        return terms | {"rlhf_reward": terms["scores"] - kl_coef * terms["kl"][~terms["unscored"]]}


def load_critic(path: str, args: Args) -> Loaded:
    config = load_config(path, args)
    config.num_labels = 1
    critic = load_classifier(path, config, args, frozen=args.use_peft)
    require(hasattr(critic.model, "score"), "--value_model_path must be a decoder-only model with a `score` head")
    if critic.fresh:
        say(f"The critic gets a new head (unused weights of {path}: {critic.unused})")
        nn.init.zeros_(critic.model.score.weight)
    return add_lora(critic, args)
