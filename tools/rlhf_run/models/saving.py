"""Save a model for plain transformers."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import Conv1D, integrations, utils

from ..data.tokenizer import Tokenizer
from ..devices import RANK, trainable
from ..flags import Args
from ..messages import explained, require
from ..pretrained import revision
from ..run.processes import on_host
from ..stored import how_to_resume, require_finite
from .loading import Loaded, add_lora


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
            copy = add_lora(load(frozen=False), args, is_copy=True)
            is_same = all(loaded.fingerprint.get(name, x) == x for name, x in copy.fingerprint.items())
            require(is_same, f"{copy.path} has changed during the run")
            copy.model.load_state_dict(weights, strict=False)
            for name, layer in model.named_modules():
                if type(layer).__module__.startswith("bitsandbytes"):  # the adapter has learnt on the quantised values
                    whole = copy.model.get_submodule(name)
                    x = integrations.bitsandbytes.dequantize_bnb_weight(layer.weight, getattr(layer, "state", None))
                    whole.weight.data.copy_(x.T if isinstance(whole, Conv1D) else x)
            model = copy.adapted.float().merge_and_unload() if copy.adapted else copy.model
        for stale in folder.glob("model*.safetensors*"):  # old weights go first and new ones come last: no mix loads
            stale.unlink()
        model.config.update(config)
        tokenizer.hf.save_pretrained(folder)
        source, name = tokenizer.hf.name_or_path, "tokenizer.model"
        with suppress(OSError):  # most tokenizers have no SentencePiece file, and transformers saves none
            (folder / name).write_bytes(Path(utils.cached_file(source, name, **revision(source, args))).read_bytes())
        model.save_pretrained(folder)
