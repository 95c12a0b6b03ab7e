"""--use_peft."""

import os

from ..devices import layers, trainable, trained_dtype
from ..flags import Args
from ..messages import explained, require, say
from ..pretrained import lineage
from ..stored import checkpoint_metadata
from .loading import Loaded, has_layers, mergeable


def add_lora(loaded: Loaded, args: Args, is_copy: bool = False) -> Loaded:
    """With --use_peft, this adds adapters in place, and freezes the rest."""
    model, path = loaded.model, loaded.path
    if not args.use_peft:
        return loaded
    stack = list(layers(model).parameters())
    experts = [name for name, p in model.named_parameters() if ".experts." in name and p.ndim == 3]  # not modules
    with explained("cannot add LoRA (install peft, and check --lora_target_modules)"):
        import peft

        model.name_or_path = os.path.abspath(path) if os.path.isdir(path) else path  # a saved adapter records it
        options = {"r": args.lora_r, "lora_alpha": args.lora_alpha, "fan_in_fan_out": model.config.model_type == "gpt2"}
        options |= {"task_type": "SEQ_CLS" if loaded.heads else "CAUSAL_LM", "modules_to_save": loaded.heads}
        targets = [name for name in args.lora_target_modules if name != "all-linear"]
        require(len(targets) in (0, len(args.lora_target_modules)), "all-linear stands alone")
        wrappers = [name for name, x in model.named_modules() if matches([name], targets) and list(x.children())]
        options["exclude_modules"] = wrappers or None  # Gemma 4's vision tower has a q_proj that is no linear layer
        options["target_parameters"] = [target for target in targets if matches(experts, [target])] or None
        config = peft.LoraConfig(target_modules=targets or "all-linear", **options)
        loaded.adapted = mergeable(peft.get_peft_model(model, config, revision=args.model_revision).eval())
    for p in trainable(model).values():
        p.data = p.data.to(trained_dtype(args))
    if is_copy or path != args.model_name_or_path:
        return loaded
    config, fused = loaded.adapted.peft_config["default"], loaded.adapted.targeted_parameter_names
    for target in targets if not checkpoint_metadata(args) else []:
        is_renamed = fused and target not in config.target_modules  # peft knows the older names of some experts
        is_found = is_renamed or matches(loaded.adapted.targeted_module_names + fused, [target])
        require(is_found, f"{path} has no layer {target} that LoRA can adapt: see --lora_target_modules")
    if frozen := " and ".join(sorted({name.split(".")[-1] for name in experts if name not in fused})):
        say(f"The experts stay frozen in {frozen}. To train those, name them in --lora_target_modules")
    if len(lineage(path, args)) > 1:  # peft and transformers load an adapter only on a whole model
        beside = os.path.dirname(os.path.realpath(path))
        if os.path.exists(f"{beside}/config.json") and has_layers(beside, stack, type(model), args):
            config.base_model_name_or_path = beside
        else:
            say(f"No merged model beside {path} equals it, so peft and transformers will misread this run's adapter/")
    return loaded


def matches(names: list[str], targets: list[str]) -> bool:
    return any(f".{name}".endswith(f".{target}") for name in names for target in targets)
