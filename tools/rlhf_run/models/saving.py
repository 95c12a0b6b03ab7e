"""Save a model for plain transformers."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..data.tokenizer import Tokenizer
from ..devices import RANK, trainable
from ..flags import Args
from ..messages import explained, require
from ..run.processes import on_host
from ..stored import how_to_resume, require_finite
from .loading import Loaded
from .lora import add_lora


def save_model(loaded: Loaded, load: Callable, tokenizer: Tokenizer, args: Args, folder: Path, **config: Any) -> None:
    """Save what plain transformers loads. Adapters and shards first go into a fresh, whole copy from `load`."""
    model = loaded.model
    weights = on_host(trainable(model)) if args.use_peft or args.fsdp else {}
    if RANK > 0:
        return
    require_finite((weights or trainable(model)).values())
    with explained(f"cannot save in {folder}. Once that is fixed, {how_to_resume(args)}"):
        if loaded.adapted:  # this comes first, in case the whole copy does not fit into memory
            own = {f"base_model.model.{name}": x for name, x in weights.items()}
            loaded.adapted.save_pretrained(folder / "adapter", state_dict=own, save_embedding_layers=False)
            tokenizer.hf.save_pretrained(folder / "adapter")
            if config:
                (folder / "adapter" / "added_config.json").write_text(json.dumps(config))
        if weights:
            copy = add_lora(load(frozen=False), args)
            is_same = all(loaded.fingerprint.get(name, x) == x for name, x in copy.fingerprint.items())
            require(is_same, f"{copy.path} has changed during the run")
            copy.model.load_state_dict(weights, strict=False)
            model = copy.adapted.merge_and_unload() if copy.adapted else copy.model
        for stale in folder.glob("model*.safetensors*"):  # old weights go first and new ones come last: no mix loads
            stale.unlink()
        model.config.update(config)
        tokenizer.hf.save_pretrained(folder)
        model.save_pretrained(folder)
