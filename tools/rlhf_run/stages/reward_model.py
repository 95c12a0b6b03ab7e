"""The models of reward_model.py."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from torch import Tensor, nn

from ..data.cells import Layout
from ..data.pairs import encode_for_reward_model
from ..data.tokenizer import Text, Tokenizer
from ..devices import autocast, pad, tensor
from ..flags import Args
from ..messages import require, say
from ..models.loading import HEADS, Loaded, add_lora, load_classifier, place
from ..models.saving import save_model
from ..models.shared_prompts import MASKABLE, lay_out
from ..pretrained import is_encoder, load_config, require_embeddings
from ..stored import AFTER_DIVERGING, CHECKPOINT, checkpoint_metadata
from ..values import shuffled
from .pairs import PairStage


@dataclass
class Flags(Args):
    overlong: Literal["drop", "keep_start", "keep_end"] = "drop"  # What to do if either text is longer than the limit.


class Models(PairStage):
    def __init__(self, script: Any, args: Args) -> None:
        super().__init__(script, args)
        path = args.model_name_or_path
        tokenizer = self.tokenizer = Tokenizer(args.tokenizer_name or path, args)
        load = partial(load_reward_model, tokenizer, args)
        loaded = add_lora(load(frozen=args.use_peft), args)
        if loaded.fresh:
            say(f"{path} gets a new head (unused weights: {loaded.unused})")
            require(args.max_steps != 0, f"{path} has no trained head to evaluate")
        self.reward_model = self.trained = place(PairScorer(loaded.model, args), args)
        self.sources, self.save_model = [loaded, tokenizer], partial(save_model, loaded, load, tokenizer, args)
        config = load_config(path, args)  # as it was before any pad token was added
        is_foreign = args.max_steps == 0 and not hasattr(loaded.model.config, "score_mean")
        ids, masks = (tuple(f"{name}_{side}" for side in script.SIDES) for name in ("input_ids", "attention_mask"))
        layout = Layout([ids, script.SIDES], {"prompt", "margin", *masks})
        self.load_pairs(partial(encode_for_reward_model, tokenizer, config, is_foreign, args), layout)

    def write_pairs(self, pairs: list, scores: Tensor) -> None:
        shift = self.normalisation(renew=self.run.due(self.args.export_steps))  # as the model is about to be saved
        super().write_pairs(pairs, (scores - shift["score_mean"]) / shift["score_std"])

    def save(self, folder: Path) -> None:
        self.save_model(folder, **self.normalisation(renew=True))

    def normalisation(self, renew: bool) -> dict:
        """The shift and scale. To `renew` them is to measure them with the current weights, once a step."""
        args, run, rows = self.args, self.run, self.data.rows
        neutral = {"score_mean": 0.0, "score_std": 1.0}
        if not run.total_steps:  # a model that is only evaluated keeps its own
            return {name: getattr(self.reward_model.classifier.config, name, x) for name, x in neutral.items()}
        if renew and run.state.get("normalised_at") != run.step:
            seen = shuffled(len(rows), args.seed, 0)[: min(512, run.step * args.batch_size)]
            scores = self.measure(self.reward_model, [rows[i] for i in seen])
            require(scores.isfinite().all(), f"the scores are not finite: {AFTER_DIVERGING}")
            run.state |= {"normalisation": self.script.normalisation(scores, args), "normalised_at": run.step}
        return run.state.get("normalisation", neutral)


class PairScorer(nn.Module):
    def __init__(self, classifier: Any, args: Args) -> None:
        super().__init__()
        self.classifier, self.args = classifier, args

    def forward(self, pairs: list) -> Tensor:
        """r(x, y) for each text, (B, 2): a linear head on its last token, or else the model's own kind of head."""
        texts = [text for pair in pairs for text in pair.texts]
        with autocast(self.args):
            if self.classifier.config.model_type not in MASKABLE:
                return classify(self.classifier, texts, self.args.fsdp).view(len(pairs), -1)
            inputs, places = lay_out(self.classifier, texts, self.args)  # a pair's prompt is computed once
            hidden = self.classifier.base_model(**inputs).last_hidden_state.flatten(0, 1)
            last_tokens = hidden[tensor([own[-1] for own in places])]  # (texts, D)
            return self.classifier.score(last_tokens).float().view(len(pairs), -1)


def classify(model: Any, texts: list[Text], is_sharded: bool) -> Tensor:
    rows = [text.ids for text in texts]
    if model.config.is_encoder_decoder and len({ids.count(model.config.eos_token_id) for ids in rows}) > 1:
        # BART and T5 take a batch only if its texts have equally many EOS tokens, so they read these one by one.
        require(not is_sharded, "--fsdp needs equally many EOS tokens in all texts")
        return torch.cat([model(pad([ids])).logits for ids in rows]).float()
    ids, mask = pad(rows, model.config.get_text_config().pad_token_id), pad([[1] * len(ids) for ids in rows])
    return model(input_ids=ids, attention_mask=mask).logits.float()


def load_reward_model(tokenizer: Tokenizer, args: Args, frozen: bool) -> Loaded:
    """The model under a head with one output, and with a pad token in which no text ends."""
    config = load_config(args.model_name_or_path, args)
    require(is_encoder(config) or tokenizer.hf.eos_token, "the tokenizer has no EOS token: see --tokenizer_name")
    require_embeddings([tokenizer.hf.vocab_size - 1], config)
    if tokenizer.hf.pad_token in (None, tokenizer.hf.eos_token, tokenizer.end_of_turn):
        tokenizer.hf.add_special_tokens({"pad_token": "<|score_pad|>"})  # transformers scores the last other token
    tokenizer.hf.padding_side = tokenizer.hf.init_kwargs["padding_side"] = "right"
    is_new = tokenizer.hf.pad_token_id >= config.get_text_config().vocab_size
    config.num_labels, config.problem_type = 1, "regression"
    config.get_text_config().pad_token_id = None if is_new else tokenizer.hf.pad_token_id
    loaded = load_classifier(args.model_name_or_path, config, args, frozen)
    model = loaded.model
    if is_new:
        model.resize_token_embeddings(tokenizer.hf.pad_token_id + 1, mean_resizing=False)
        model.config.get_text_config().pad_token_id = tokenizer.hf.pad_token_id
    for name, weight in model.named_parameters():  # variance 1 / (d + 1): Stiennon et al., appendix B.1
        if name in loaded.fresh and weight.ndim == 2 and len(weight) == 1:
            nn.init.normal_(weight, std=1 / math.sqrt(weight.shape[1] + 1))
    if checkpoint_metadata(args):  # a run keeps the heads it began with
        with safetensors.safe_open(Path(args.output_dir, CHECKPOINT), "pt") as file:
            loaded.heads = [x for x in HEADS if f".{x}.modules_to_save." in " ".join(file.keys())] or ["score"]
    return loaded
