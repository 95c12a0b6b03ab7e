"""What comes before the models are loaded: the flags are checked, processes meet, and the output folder is taken."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path

import filelock
import torch
import transformers
import yaml
from torch import distributed

from .configs import parse_values, read_config
from .data.rows import load_module
from .devices import DEVICE, WORLD
from .flags import Args
from .messages import explained, require, say
from .run.logs import push
from .run.processes import on_main
from .stored import CHECKPOINT, checkpoint_metadata, how_to_resume
from .values import seed_globals


@contextmanager
def launch(args: Args, script: str) -> Iterator[Args]:
    """Resolve and check the flags, join the other processes, and take the output folder."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages: a fresh CPU tensor takes far fewer page faults
    is_resolved = not (args.config or getattr(args, "demo", False))
    require(is_resolved, "give a config or the demo to Args(...) with only the flags that differ, or use `parse`")
    defaults = vars(type(args)())
    args = parse_values(type(args), {name: x for name, x in asdict(args).items() if x != defaults[name]})
    args.check()
    args.check_added()
    load_module.cache_clear()
    seed_globals(args.seed)
    if args.sanity_check:
        say("This is only a --sanity_check, also if resumed. Start the real run in another --output_dir")
        args.batch_size, args.eval_samples = min(args.batch_size, args.small_batch()), min(args.eval_samples, 8)
        args.report_to, args.push_to_hub = (), False
    if args.dtype == "bfloat16-pure" and args.learning_rate < 2e-5:
        say("warning: at this learning rate, bfloat16-pure rounds most updates away. Use --dtype bfloat16")
    has_bf16 = DEVICE.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    args.dtype = args.dtype or ("bfloat16" if has_bf16 else "float32")
    args.output_dir = args.output_dir or f"runs/{script}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans again for each shape, and ours change all the time
        if args.dtype == "float32":  # SDPA has no fused kernel for grouped queries in fp32, so have the keys repeated
            transformers.integrations.sdpa_attention.use_gqa_in_sdpa = lambda *_: False
    if WORLD > 1:  # the timeout is long because the others wait while the first process prepares the data
        distributed.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo", timeout=timedelta(hours=2))
    with ExitStack() as at_exit:
        yield on_main(take_folder, args, script, at_exit)
    if WORLD > 1:
        distributed.destroy_process_group()


def take_folder(args: Args, script: str, at_exit: ExitStack) -> Args:
    """Lock the output folder until the process ends, and check that it is empty or holds this very run."""
    folder, kind = Path(args.output_dir), type(args)
    log = folder / "metrics.jsonl"
    has_failed_at_once = log.exists() and not log.stat().st_size and not any(folder.glob("*.safetensors"))
    if any(folder.glob("[!.]*")) and not has_failed_at_once:
        require(args.resume, f"{folder} is not empty: add --resume to continue its run, or choose another --output_dir")
        is_final = any(folder.glob("model*.safetensors")) and not (folder / CHECKPOINT).exists()
        require(not is_final, f"{folder} holds a finished model and no checkpoint: choose another --output_dir")
        stored = checkpoint_metadata(args).get("flags")  # args.yaml may have been edited since
        values = yaml.safe_load(stored) if stored else read_config(kind, folder / "args.yaml", is_resuming=False)
        require("resume" in values, f"{folder} is from `python`, so it has no checkpoint: choose another --output_dir")
        saved = asdict(parse_values(kind, {name: x for name, x in values.items() if name in vars(args)}))
        fixed = sorted(saved.keys() - args.free_on_resume())
        if (folder / CHECKPOINT).exists() and not stored:  # an earlier release, whose defaults the run keeps
            args = replace(args, **{x: saved[x] for x in fixed if getattr(args, x) == getattr(kind, x)})
        changed = [f"--{name} (was {saved[name]})" for name in fixed if getattr(args, name) != saved[name]]
        require(not changed, f"--resume would change {', '.join(changed)}. Restore them, and {how_to_resume(args)}")
    with explained(f"cannot write to {folder}, or another run is using it"):
        at_exit.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
    if args.push_to_hub:
        push(args, script, is_trial=True)  # a missing token shows now, not after training
    return args
