"""--use_peft."""

import os

from ..devices import trainable, trained_dtype
from ..flags import Args
from ..messages import explained, require
from ..stored import checkpoint_metadata
from .loading import Loaded, mergeable


def add_lora(loaded: Loaded, args: Args) -> Loaded:
    """With --use_peft, this adds adapters in place, and freezes the rest."""
    model, path = loaded.model, loaded.path
    if not args.use_peft:
        return loaded
    with explained("cannot add LoRA (install peft, and check --lora_target_modules)"):
        import peft

        model.name_or_path = os.path.abspath(path) if os.path.isdir(path) else path  # a saved adapter records it
        options = {"r": args.lora_r, "lora_alpha": args.lora_alpha, "fan_in_fan_out": model.config.model_type == "gpt2"}
        options |= {"task_type": "SEQ_CLS" if loaded.heads else "CAUSAL_LM", "modules_to_save": loaded.heads}
        targets = [name for name in args.lora_target_modules if name != "all-linear"]
        require(len(targets) in (0, len(args.lora_target_modules)), "all-linear stands alone")
        config = peft.LoraConfig(target_modules=targets or "all-linear", **options)
        loaded.adapted = mergeable(peft.get_peft_model(model, config, revision=args.model_revision).eval())
        for target in targets if path == args.model_name_or_path and not checkpoint_metadata(args) else []:
            is_found = any(f".{name}".endswith(f".{target}") for name in loaded.adapted.targeted_module_names)
            require(is_found, f"{path} has no module {target}")
    for p in trainable(model).values():
        p.data = p.data.to(trained_dtype(args))
    return loaded
