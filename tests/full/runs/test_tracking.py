"""TensorBoard, Weights & Biases and the Hub."""

import json
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import pytest
import wandb
from huggingface_hub.utils import filter_repo_objects
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

import tiny


def wandb_records(path):
    """A .wandb file is a 7-byte header and then LevelDB's log format: 32 KiB blocks of framed fragments."""
    data, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def test_both_trackers_hold_every_step_of_a_resumed_run(script, monkeypatch, tmp_path):
    for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    flags = tiny.flags(script, report_to=("tensorboard", "wandb"), lr_scheduler_type="constant", eval_samples=1)
    tiny.run(script, **flags | tiny.length(script, 2))
    out = tiny.run(script, **flags | tiny.length(script, 4), resume=True)
    wandb.teardown()
    losses = {row["step"]: row["train/loss"] for row in out.metrics}

    events = EventAccumulator(str(out.folder / "tensorboard")).Reload()
    assert [(e.step, e.value) for e in events.Scalars("train/loss")] == [
        (k, pytest.approx(x)) for k, x in losses.items()
    ]

    records = [record for path in out.folder.glob("wandb/offline*/*.wandb") for record in wandb_records(path)]
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1
    rows = [{i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in r.history.item} for r in records]
    assert {row["_step"]: row["train/loss"] for row in rows if "train/loss" in row} == pytest.approx(losses)
    tables = [json.loads(path.read_text()) for path in out.folder.glob("wandb/offline*/files/media/table/*")]
    assert [list(out.samples[-1].values())[1:]] in [table["data"] for table in tables]


@pytest.fixture
def hub(monkeypatch):
    """For each repository, whether it was made private and which files it got."""
    repositories = {}

    def create_repo(repo_id, private=False, exist_ok=False):
        assert exist_ok or repo_id not in repositories
        return repositories.setdefault(repo_id, SimpleNamespace(repo_id=repo_id, private=private))

    def upload_folder(repo_id, folder_path, allow_patterns):
        names = [str(path.relative_to(folder_path)) for path in folder_path.rglob("*") if path.is_file()]
        repositories[repo_id].files = set(filter_repo_objects(names, allow_patterns=allow_patterns))

    monkeypatch.setattr(huggingface_hub, "create_repo", create_repo)
    monkeypatch.setattr(huggingface_hub, "upload_folder", upload_folder)
    return repositories


def test_a_new_repository_is_private_and_named_after_the_output_folder(script, hub, tmp_path):
    tiny.run(script, push_to_hub=True, output_dir=str(tmp_path / "my-model"))
    assert {name: repository.private for name, repository in hub.items()} == {"my-model": True}


def test_sanity_check_is_short_and_goes_nowhere(script, hub):
    out = tiny.run(script, sanity_check=True, push_to_hub=True, report_to=("tensorboard",), **tiny.length(script, 99))
    assert len(out.metrics) == 3 and not hub and not (out.folder / "tensorboard").exists()


def test_missing_credentials_and_extras_show_at_start_up(script, monkeypatch, seen):
    monkeypatch.delenv("HF_TOKEN", raising=False)
    with tiny.refused("--push_to_hub"):
        tiny.run(script, push_to_hub=True)
    monkeypatch.setattr(wandb, "init", Mock(side_effect=wandb.errors.UsageError("no API key")))
    with tiny.refused("--report_to", "no API key"):
        tiny.run(script, report_to=("wandb",))
    monkeypatch.setattr(tiny.SCRIPTS[script], "find_spec", lambda name: None)
    with tiny.refused("peft"):
        tiny.run(script, use_peft=True)
    assert not seen.runs


def test_push_uploads_the_model_and_a_card_but_no_other_file_and_no_local_path(script, hub):
    flags = tiny.flags(script, hub_model_id="me/tiny", eval_samples=1, use_peft=True, export_steps=1)
    (tiny.run(script, **flags).folder / "tokenizer notes.txt").write_text("mine")
    out = tiny.run(script, **flags, push_to_hub=True, resume=True)
    expected = {"model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    assert hub["me/tiny"].files - {"generation_config.json"} == expected | {"README.md", "metrics.jsonl"}
    assert not any(str(out.folder.parents[1]).encode() in (out.folder / name).read_bytes() for name in hub["me/tiny"].files)
    card = huggingface_hub.ModelCard.load(out.folder / "README.md")
    assert card.data.library_name == "transformers" and f"{script}.py" in card.text and "learning_rate" in card.text
