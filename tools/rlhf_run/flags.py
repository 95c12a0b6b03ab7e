"""The flags that the runner adds to a script's. Those that the script has too are here because they take more."""

import math
import os
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from .devices import WORLD
from .messages import require, require_positive

DATA_FILE = re.compile(r"(?i)(.+?)(-\d+-of-\d+.*)?\.(jsonl|json|csv|tsv|parquet|txt)(\.gz|\.bz2|\.zst)?")


@dataclass
class Args:
    model_name_or_path: str = ""  # A Hub id or a folder. A LoRA adapter is merged into its base on loading.
    dataset_name: str = ""  # A Hub id, a folder, or a .jsonl .json .csv .tsv .parquet or .txt file (may be compressed).
    micro_batch_tokens: int | None = None  # Tokens per micro-batch, by default what fits. Lower it to save memory.
    dtype: Literal["float32", "bfloat16", "bfloat16-pure"] | None = None  # bfloat16 is autocast, the default on GPUs.
    save_steps: int = 100  # Replace the checkpoint every N steps, and at the end. 0 writes none.

    # Models and data
    tokenizer_name: str | None = None  # The Hub id or folder of the tokenizer, if it is not the model's own.
    model_revision: str | None = None  # A branch, tag or commit of the model on the Hub.
    attn_implementation: str | None = None  # eager, sdpa, flash_attention_2, ... By default transformers chooses.
    trust_remote_code: bool = False  # Allow the custom code that comes with a model to run.
    dataset_eval_split: str | None = None  # By default `validation`, or else a tenth of the prompts is held out.
    eval_dataset_name: str | None = None  # A separate data set, of which --eval_samples rows are evaluated.
    dataset_num_proc: int | None = None  # Processes for tokenising. On Linux the default is one a core, up to 16.
    columns: tuple[str, ...] = ()  # NEW=OLD ...: rename columns. OLD may be nested, as in prompt=prompt.text.
    preprocess: str | None = None  # FILE.py:FUNC, run after --columns. It returns the new row, or None to drop it.

    # Memory and speed
    compile: bool = False  # Use torch.compile for training.
    gradient_checkpointing: bool = False  # Save memory by recomputing activations in the backward pass.
    use_peft: bool = False  # Train LoRA adapters instead of all weights.
    lora_r: int = 16  # The rank of the adapters.
    lora_alpha: int = 32  # Adapters are scaled by alpha / r.
    lora_target_modules: tuple[str, ...] = ()  # Modules to adapt. By default, all linear layers but the output head.
    load_in_4bit: bool = False  # With --use_peft, hold the frozen weights in NF4.
    load_in_8bit: bool = False  # With --use_peft, hold the frozen weights in int8.
    fsdp: bool = False  # Under torchrun, shard the weights with FSDP2 instead of copying them to every process.

    # Output
    sanity_check: bool = False  # Try the set-up with three small steps, without trackers or upload.
    export_steps: int = 0  # Also save the model every N steps, in step-N/.
    resume: bool = False  # Continue from the checkpoint in --output_dir.
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = ()  # Log to these as well as to metrics.jsonl.
    push_to_hub: bool = False  # Upload the model with a model card. A new repository is private.
    hub_model_id: str | None = None  # USER/NAME on the Hub. By default, the name of --output_dir.

    if TYPE_CHECKING:  # the script declares the other flags, and `check`

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def check_added(self) -> None:
        require_positive(self, "dataset_num_proc lora_r")
        require_positive(self, "lora_alpha eval_steps save_steps export_steps", or_zero=True)
        require(self.model_name_or_path and self.dataset_name, "give --model_name_or_path and --dataset_name")
        for name in filter(DATA_FILE.fullmatch, [self.dataset_name, self.eval_dataset_name or ""]):
            require(os.path.isfile(name), f"{name}: no such file")
        require(all(re.fullmatch(".+=.+", pair) for pair in self.columns), "--columns takes pairs NEW=OLD")
        require(self.output_dir or not self.resume, "--resume needs --output_dir")
        if self.load_in_4bit or self.load_in_8bit:
            require(self.load_in_4bit != self.load_in_8bit, "give --load_in_4bit or --load_in_8bit, not both")
            require(self.use_peft and not self.fsdp, "quantised weights need --use_peft, and no --fsdp")
        require(not self.fsdp or WORLD > 1, "--fsdp needs several processes: start with torchrun --nproc-per-node N")

    def free_on_resume(self) -> set[str]:
        """The flags that a resume may change."""
        free = {"output_dir", "resume", "micro_batch_tokens", "fsdp", "gradient_checkpointing", "compile"}
        free |= {"save_steps", "eval_steps", "export_steps", "report_to", "push_to_hub", "hub_model_id"}
        free |= {"dataset_num_proc", "attn_implementation", "eval_group_size", "eval_temperature"}
        length = {"total_episodes", "num_train_epochs", "max_steps"}
        return free | length if self.lr_scheduler_type == "constant" else free

    def small_batch(self) -> int:
        """The batch size of a --sanity_check."""
        return math.lcm(8, getattr(self, "group_size", 1), getattr(self, "num_mini_batches", 1))


@dataclass
class RLArgs(Args):
    stop_token: str = "eos"  # Stop at EOS (`eos`), at EOS or a given token (its text), or never (`none`).

    # The reference, scoring and evaluation
    ref_model_path: str | None = None  # The reference, pi_ref. By default, the initial policy.
    reward_input: Literal["full", "response", "pair"] = "full"  # Prompt + response, response alone, or two segments.
    eval_temperature: float | None = None  # The temperature in evaluation, by default --temperature. 0 is greedy.

    def check_added(self) -> None:
        super().check_added()
        require_positive(self, "eval_temperature", or_zero=True)
        require(math.isfinite(self.missing_eos_score or 0), "--missing_eos_score must be finite")
