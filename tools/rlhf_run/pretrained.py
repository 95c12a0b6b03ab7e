"""Find a pretrained model's files, and read its config."""

import json
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError, RepositoryNotFoundError

from .flags import Args
from .messages import InputError, explained, require


def from_hub(auto: Any, path: str, args: Args, **options: Any) -> Any:
    options |= revision(path, args)
    with explained(f"cannot load {path!r}"):
        try:
            return auto.from_pretrained(path, trust_remote_code=args.trust_remote_code, **options)
        except OSError as error:  # transformers takes a missing folder for a Hub id, and then blames the connection
            is_missing = type(error.__cause__) in (HFValidationError, LocalEntryNotFoundError, RepositoryNotFoundError)
            raise InputError("no such folder, and no such model found on the Hub") if is_missing else error from None


def revision(path: str, args: Args) -> dict:
    return {"revision": args.model_revision if path == args.model_name_or_path else None}


def lineage(path: str, args: Args) -> list[str]:
    """A whole model, and then the LoRA adapters on it, if `path` is one."""
    with explained(f"cannot load {path!r}: no such folder, and no usable model on the Hub"):
        file = transformers.utils.find_adapter_config_file(path, **revision(path, args))
    return [*lineage(json.loads(Path(file).read_bytes())["base_model_name_or_path"], args), path] if file else [path]


def load_config(path: str, args: Args) -> Any:
    return from_hub(transformers.AutoConfig, lineage(path, args)[0], args)


def require_embeddings(ids: list[int], config: Any) -> None:
    is_known = min(ids) >= 0 and max(ids) < config.get_text_config().vocab_size
    require(is_known, f"a token that {config.name_or_path} has no embedding for (resize it, or see --tokenizer_name)")


def is_encoder(config: Any) -> bool:
    return config.is_encoder_decoder or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING


def context_length(config: Any, tokenizer: Any) -> int:
    sizes = config.get_text_config()
    positions = getattr(sizes, "max_position_embeddings", None) or getattr(sizes, "max_seq_len", 2**31)
    return min(positions - 2 if "roberta" in config.model_type else positions, tokenizer.hf.model_max_length)


def length_limit(context: int, args: Args) -> tuple[int, str]:
    """The most tokens in a text, and what sets that."""
    if (limit := args.max_length or 1024) <= context:
        return limit, f"--max_length {limit}"
    return context, f"the context of {context} tokens (the model's, or its tokenizer's model_max_length)"
