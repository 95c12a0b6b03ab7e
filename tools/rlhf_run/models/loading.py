"""Make a model ready to train: load it, perhaps quantised, give it LoRA adapters, and put it on its devices."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import distributed, nn
from torch.distributed import fsdp

from rlhf_kernels import tune_for_cpu

from ..devices import DEVICE, WORLD, layers, trainable, trained_dtype
from ..flags import Args
from ..messages import explained, require, say
from ..pretrained import from_hub, lineage, load_config, revision
from ..stored import checkpoint_metadata
from ..values import digest


@dataclass
class Loaded:
    """A transformers model, and what we know about it."""

    model: Any
    path: str
    fresh: set[str]  # the weights that its files lack
    unused: str  # a few that its files have, and it does not
    fingerprint: dict[str, str]
    heads: list[str] | None  # a classifier's, which LoRA trains whole
    adapted: Any = None  # peft's wrapper, which saves and merges the adapter


def load_model(auto: Any, path: str, args: Args, frozen: bool, heads: list | None = None, **options: Any) -> Loaded:
    """A model with dropout off. A frozen one may take fewer bits."""
    base, *adapters = lineage(path, args)
    config = load_config(path, args)
    is_known = type(config) in auto._model_mapping or auto.__name__ in getattr(config, "auto_map", {})
    require(is_known, f"the {config.model_type} family is not supported as a {'reward model' if heads else 'policy'}")
    is_savable = path != args.model_name_or_path or not hasattr(config, "quantization_config")
    require(is_savable, f"{path} is stored quantised, so the result could not be saved: give the unquantised model")
    options["dtype"] = torch.bfloat16 if frozen and args.dtype == "bfloat16" else trained_dtype(args)
    if args.use_peft and not frozen:  # an adapter is merged into this copy, and bf16 would round its update away
        options["dtype"] = torch.float32
    options |= {"attn_implementation": args.attn_implementation, "use_kernels": False}  # some have no backward pass
    is_quantised = frozen and (args.load_in_4bit or args.load_in_8bit)
    if is_quantised:
        require(not adapters, f"{path} is an adapter: to quantise, merge it first")
        how = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": options["dtype"], "llm_int8_skip_modules": heads}
        bits = transformers.BitsAndBytesConfig(load_in_8bit=args.load_in_8bit, load_in_4bit=args.load_in_4bit, **how)
        options |= {"quantization_config": bits, "device_map": DEVICE}
    torch.manual_seed(args.seed)
    model, info = from_hub(auto, base, args, output_loading_info=True, ignore_mismatched_sizes=True, **options)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # bitsandbytes would repack 4-bit weights for inference only
            module.support_avx512bf16_for_cpu = False
    fresh = info["missing_keys"] | {name for name, *_ in info["mismatched_keys"]}
    samples = [sample_weights(model, lambda name: name not in fresh), getattr(model.config, "score_mean", None)]
    for adapter in adapters:
        import peft

        lora = replace(peft.PeftConfig.from_pretrained(adapter, **revision(adapter, args)), task_type=None)
        with explained(f"cannot load the adapter {adapter}"):
            adapted = peft.PeftModel(model, lora)
            missing, left_over = adapted.load_adapter(adapter, "default", **revision(adapter, args))
            misfits = missing + [name for name in left_over if "lora_" in name and "lm_head" not in name]
            require(not misfits, f"its weights do not fit a {type(model).__name__}: see {min(misfits, default='')}")
        samples += sample_weights(adapted, lambda name: ".default" in name)  # the adapter's own
        model = mergeable(adapted).merge_and_unload().requires_grad_(True).eval()
        fresh = {name for name in fresh if set(name.split(".")).isdisjoint(lora.modules_to_save or [])}
    unused = ", ".join(sorted(info["unexpected_keys"], key=len)[:4]) or "none"
    name = f"{path} (as {type(model).__name__}, quantised: {is_quantised}, new head: {bool(fresh)})"
    fingerprint = {name: digest([samples, getattr(model.config, "score_std", None)])}
    return Loaded(model, path, fresh, unused, fingerprint, heads)


def sample_weights(model: nn.Module, is_wanted: Callable) -> list:
    """Up to 256 numbers of each tensor, rounded so that they are the same in fp32 and in bf16."""
    tensors = [p.flatten() for name, p in model.named_parameters() if is_wanted(name)]
    return [x[:: len(x) // 256 + 1].bfloat16().tolist() for x in tensors]


def has_layers(folder: str, stack: list, kind: type, args: Args) -> bool:
    """Whether the layers of the model in this folder have these weights, to rounding."""
    pairs = zip(stack, layers(from_hub(kind, folder, args, dtype=stack[0].dtype)).parameters())
    return all(a.shape == b.shape and (a - b).norm() <= torch.finfo(a.dtype).eps * a.norm() for a, b in pairs)


def mergeable(adapted: Any) -> Any:
    embedding, head = adapted.get_input_embeddings(), adapted.get_output_embeddings()
    is_adapted = hasattr(embedding, "lora_A") or hasattr(head, "lora_A")
    require(not (is_adapted and head and head.weight is embedding.weight), "LoRA on a tied lm_head cannot be merged")
    return adapted


HEADS = ["score", "classifier", "pre_classifier", "pooler", "classification_head"]  # never quantised, and no LoRA


def load_classifier(path: str, config: Any, args: Args, frozen: bool) -> Loaded:
    config.get_text_config().use_cache = False  # it would waste memory, and checkpointing would fill it twice
    loaded = load_model(transformers.AutoModelForSequenceClassification, path, args, frozen, HEADS, config=config)
    body = {x for x in loaded.fresh if x.startswith(f"{loaded.model.base_model_prefix}.") and ".pooler." not in x}
    require(not body, f"{path} has no trained {min(body, default='')}: its weights do not fit its config.json")
    for adapter in lineage(path, args)[1:]:  # one of ours has its shift inside it, or in the model merged beside it
        files = [Path(adapter, "added_config.json"), Path(adapter).resolve().parent / "config.json"]
        if file := next(filter(Path.exists, files if Path(adapter).name == "adapter" else files[:1]), None):
            stored = json.loads(file.read_bytes())
            loaded.model.config.update({name: stored[name] for name in ("score_mean", "score_std") if name in stored})
    return loaded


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


def place(root: Any, args: Args) -> Any:
    """Move a module to the device, with the layers of its models checkpointed, compiled or sharded as the flags ask."""
    stack = [layer for model in root.children() for layer in layers(model)]
    for layer in stack:
        if args.gradient_checkpointing:  # transformers' own switch needs training mode, which turns dropout on
            layer.forward = partial(torch.utils.checkpoint.checkpoint, layer.forward, use_reentrant=False)
        if args.compile:
            layer.compile(dynamic=True)
    tune_for_cpu(root if args.fsdp else root.to(DEVICE), is_compiled=args.compile, is_sharded=args.fsdp)
    if args.fsdp:  # FSDP casts to bf16 itself, since autocast would keep a cast copy of every whole layer
        casts = fsdp.MixedPrecisionPolicy(*((torch.bfloat16, torch.float32) if args.dtype == "bfloat16" else ()))
        mesh = distributed.init_device_mesh(DEVICE.type, (WORLD,))
        for module in [*stack, root]:
            fsdp.fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=casts)
    return root
