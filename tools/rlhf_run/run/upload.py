"""--push_to_hub."""

import json
import os
import re
from dataclasses import asdict
from pathlib import Path

import huggingface_hub

from ..flags import Args
from ..messages import explained


def push(args: Args, script: str, is_trial: bool = False) -> None:
    """Upload the model, its metrics and a card. args.yaml and the adapter stay, as they can hold local paths."""
    folder = Path(args.output_dir)
    names = ["model*.safetensors*", "config.json", "generation_config.json", "tokenizer.*", "tokenizer_config.json"]
    names += ["vocab.*", "merges.txt", "*piece*.model", "chat_template.jinja", "additional_chat_templates/*.jinja"]
    names += ["modeling_*.py", "configuration_*.py", "tokenization_*.py", "README.md", "metrics.jsonl"]
    with explained("--push_to_hub failed. It needs a valid --hub_model_id and a token that can write (hf auth login)"):
        name = huggingface_hub.create_repo(args.hub_model_id or folder.resolve().name, private=True, exist_ok=True)
        if is_trial:
            return huggingface_hub.auth_check(name.repo_id, write=True)
        base = None if os.path.isdir(args.model_name_or_path) else args.model_name_or_path
        header = huggingface_hub.ModelCardData(base_model=base, library_name="transformers", tags=["plain-rlhf"])
        numbers = json.dumps({flag: x for flag, x in asdict(args).items() if isinstance(x, int | float)})
        card, opening = folder / "README.md", f"---\n{header}\n---\n\nTrained with {script}.py:\n\n    "
        if not card.exists() or re.fullmatch(re.escape(opening) + r"\{.*\}\n", card.read_text(errors="replace")):
            card.write_text(f"{opening}{numbers}\n")  # but a card that the user has edited stays
        huggingface_hub.upload_folder(repo_id=name.repo_id, folder_path=folder, allow_patterns=names)
