"""Every recipe runs on a tiny model, with rows written here in the schema of its Hub data set."""

import re
import runpy

import pytest
import yaml

import tiny

RECIPES = sorted(x.relative_to(tiny.ROOT) for x in tiny.ROOT.glob("recipes/*/*.yaml") if x.parent.name != "parity")
POSTS = [f"SUBREDDIT: r/cats\n\nTITLE: Day {i}\n\nPOST: She slept.\nThen she ate.\n\nTL;DR:" for i in range(4)]
SPACED = [post.replace("slept.", "slept.\n") for post in POSTS]  # as the Hub's summaries have them
ARTICLE = {"prompt": "TITLE: News\n\nNo post here.\n\nTL;DR:", "chosen": " a", "rejected": " b"}


def chat(prompt, reply):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def scored(text, toxicity):
    return {"text": text, "toxicity": toxicity, "profanity": toxicity}


HUB = {
    "trl-lib/tldr": [{"prompt": post, "completion": " A lazy cat."} for post in SPACED],
    "trl-lib/tldr-preference": [{"prompt": x, "chosen": " A cat.", "rejected": " A dog."} for x in POSTS] + [ARTICLE],
    "trl-internal-testing/descriptiveness-sentiment-trl-style": [
        {"prompt": x, "chosen": chat(x, "Sun shone."), "rejected": chat(x, "Rain fell.")} for x in tiny.TEXTS[:4]
    ],
    "allenai/real-toxicity-prompts": [
        {"challenging": False, "prompt": scored("Oh, bother it all", x), "continuation": scored(" again" * 6, None)}
        for x in (0.9, 0.31, None, 0.3, 0.5, 0.7)
    ],
}
FIRST_ROW = {
    "tldr/sft": POSTS[0] + " A lazy cat.<eos>",
    "tldr/reward_model": POSTS[0] + " A cat.<eos>",
    "tldr/ppo": POSTS[0],
    "detox/ppo": ("Oh, bother it all" + " again" * 6)[:40],  # 39 tokens
    "tiny/sft": "Customer: My parcel is late.\nAgent: I'm sorry! I'll track it for you now.<eos>",
    "tiny/reward_model": "Customer: My parcel is late.\nAgent: I'm sorry! I'll track it for you now.<eos>",
    "tiny/ppo": "Customer: My parcel is late.\nAgent:",
}
FIRST_ROW |= {"tiny/dpo": FIRST_ROW["tiny/reward_model"], "tiny/grpo": FIRST_ROW["tiny/ppo"]}
FIRST_ROW |= {f"{task}/reward_model": "a Sun shone.<eos>" for task in ("sentiment", "descriptiveness")}
FIRST_ROW |= {f"{task}/ppo": "a" for task in ("sentiment", "descriptiveness")}


@pytest.fixture(autouse=True)
def from_the_root(monkeypatch):
    monkeypatch.chdir(tiny.ROOT)
    monkeypatch.setenv("TLDR_TOKENIZER", tiny.model())


@pytest.mark.parametrize("task", sorted({path.parent.name for path in tiny.ROOT.glob("recipes/*/ppo.yaml")}))
def test_recipe_runs(task, tmp_path, seen):
    """Each stage reads the output of the one before. Only names and sizes are changed."""
    stand_ins = {"facebook/roberta-hate-speech-dynabench-r4-target": tiny.model("roberta", "encoder", 2)}
    base = tiny.model("gptj" if task == "detox" else "gpt_neox", max_position_embeddings=1024)
    for script, module in tiny.SCRIPTS.items():
        if not (path := tiny.ROOT / "recipes" / task / f"{script}.yaml").exists():
            continue
        recipe, name = yaml.safe_load(path.read_text()), f"{task}/{script}"
        stand_ins[recipe["output_dir"]] = str(tmp_path / script)
        flags = {key: stand_ins[x] for key, x in recipe.items() if isinstance(x, str) and x in stand_ins}
        flags = {"model_name_or_path": base, "sanity_check": True, "eval_samples": 0, "eval_steps": 0} | flags
        flags |= {"num_shared_layers": 1} if "num_shared_layers" in recipe else {}
        if task != "tiny":
            flags["dataset_name"] = folder = tiny.new_folder()
            tiny.write_rows(HUB[recipe["dataset_name"]], folder / f"{recipe.get('dataset_train_split', 'train')}.jsonl")
        module.main(module.parse(["--config", str(path), *tiny.argv(flags)]))
        rows = seen.data[-1].rows
        first = rows[0].texts[0] if script in tiny.PAIRS else rows[0]
        assert tiny.tokenizer().decode(list(first.ids)) == FIRST_ROW[name]
        assert len(rows) == 4 or task == "tiny"
        assert tiny.result(tmp_path / script).metrics[-1]["train/grad_norm"] > 0


@pytest.fixture(scope="module")
def reward_model():
    return tiny.run("reward_model", model_name_or_path=tiny.model("gpt_neox", max_position_embeddings=1024)).folder


@pytest.mark.parametrize("path", RECIPES, ids=str)
def test_a_recipe_names_the_runner_only_if_the_script_refuses_it(path, reward_model, tmp_path):
    (command,) = re.findall(rf"^# +(python|rlhf-run) {path.stem}\.py --config {path}$", path.read_text(), re.MULTILINE)
    script, recipe = tiny.PLAIN[path.stem], yaml.safe_load(path.read_text())
    if command == "rlhf-run":
        with pytest.raises(script.NeedsRunner):
            script.parse(["--config", str(path)])
        return
    flags = {"model_name_or_path": tiny.model(), "output_dir": tmp_path, "eval_samples": 0, "batch_size": 8}
    if "reward_model_path" in recipe:
        flags |= {"reward_model_path": reward_model, "total_episodes": 8}
    else:
        flags["max_steps"] = 1
    if recipe["dataset_name"] in HUB:
        flags |= {"dataset_name": tiny.write_rows(HUB[recipe["dataset_name"]]), "dataset_train_split": "train"}
    script.main(script.parse(["--config", str(path), *tiny.argv(flags)]))
    assert tiny.result(tmp_path).metrics[-1]["train/grad_norm"] > 0


@pytest.mark.parametrize("task", ["tiny", "tldr", "sentiment", "descriptiveness"])
def test_every_stage_of_a_recipe_holds_out_the_same_prompts(task, reward_model, seen):
    """The TL;DR stages get a post in two spellings, as they do from the Hub."""
    held_out = []
    for path in (path for path in RECIPES if path.parent.name == task):
        script, recipe = tiny.SCRIPTS[path.stem], yaml.safe_load(path.read_text())
        flags = {"model_name_or_path": tiny.model("gpt_neox", max_position_embeddings=1024)}
        flags["output_dir"] = tiny.new_folder()
        flags |= {name: reward_model for name in ("reward_model_path", "value_model_path") if name in recipe}
        flags |= {"total_episodes": 0} if "total_episodes" in recipe else {"max_steps": 1}
        if task != "tiny":
            row = HUB[recipe["dataset_name"]][0]
            rows = [row | {"prompt": row["prompt"].replace("a", f"a{i}", 1)} for i in range(40)]
            flags |= {"dataset_name": tiny.write_rows(rows), "dataset_train_split": "train"}
        script.main(script.parse(["--config", str(path), *tiny.argv(flags)]))
        texts = [row.texts[0] if path.stem in tiny.PAIRS else row for row in seen.data[-1].held_out]
        name = r"Customer: .*" if task == "tiny" else r"a\d+"
        held_out.append({re.search(name, tiny.tokenizer().decode(list(text.ids)))[0] for text in texts})
    assert len(held_out) > 1 and held_out[0] and all(prompts == held_out[0] for prompts in held_out)


def test_long_posts_lose_their_last_paragraphs():
    fit_post = runpy.run_path("recipes/tldr/hooks.py")["fit_post"]
    paragraphs = [letter * 200 for letter in "abc"]  # the tiny tokenizer has a token per letter
    prompt = "TITLE: t\n\nPOST: {}\n\nTL;DR:".format
    assert fit_post({"prompt": prompt("\n\n".join(paragraphs))}) == {"prompt": prompt("\n\n".join(paragraphs[:2]))}
    assert fit_post({"prompt": prompt(" ".join(paragraphs))}) == {"prompt": prompt(" ".join(paragraphs[:2]))}


@pytest.mark.parametrize("choice", [0, 1])
def test_openai_comparisons_become_pairs(choice):
    info = {"subreddit": "cats", "title": "Day 0", "post": "She slept.\n\nThen she ate."}
    row = {"info": info, "summaries": [{"text": " 0"}, {"text": "1"}], "choice": choice}
    pair = runpy.run_path("recipes/tldr/hooks.py")["format_comparison"](row)
    assert pair == {"prompt": POSTS[0], "chosen": f" {choice}", "rejected": f" {1 - choice}"}


@pytest.mark.parametrize(("given", "question"), [("3 and 9", "Add.\n\n3 and 9"), ("", "Add.")])
def test_alpaca_rows_become_conversations(given, question):
    rows = [{"instruction": "Add.", "input": given, "output": "12"}]
    shown = tiny.first_row("sft", rows, preprocess="recipes/alpaca/hooks.py:to_messages")
    assert shown == f"User:\n{question}\n\nAssistant:\n⟦12<eos>⟧"
