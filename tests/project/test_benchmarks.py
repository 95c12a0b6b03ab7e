"""The small tools that results rest on."""

import itertools
import json
import re
import runpy

import pytest
import torch

import judge
import sst2
import sst2_pipeline
import three_methods
import tiny
import verifiable_reward


@pytest.mark.parametrize("base", [tiny.model(), tiny.model("bert", "encoder")], ids=["decoder", "encoder"])
def test_the_judge_gives_the_score_that_ppo_gives(base):
    reward = str(tiny.run("reward_model", model_name_or_path=base).folder)
    flags = {"reward_model_path": reward, "reward_fn": None, "dataset_eval_split": "train", "eval_samples": 4}
    samples = tiny.run("ppo", total_episodes=0, missing_eos_penalty=None, **flags).samples
    scores = judge.classify(reward, [sample["prompt"] + sample["response"] for sample in samples])[:, 0]
    assert scores.tolist() == pytest.approx([sample["score"] for sample in samples], abs=1e-4)


@pytest.fixture
def sentences(tmp_path):
    for split, count in {"train": 12, "validation": 20}.items():
        lines = [f"{i % 2},w{i} and so on {'good' if i % 2 else 'bad'}" for i in range(count)]
        (tmp_path / f"{split}.csv").write_text("\n".join(["label,sentence", *lines]))
    return tmp_path


def test_sst2_pairs_follow_the_labels_and_test_openings_are_unseen(sentences):
    pairs = sst2.pairs(sst2.read(sentences, "train"))
    assert len(pairs) == 6 and all("good" in pair["chosen"] and "bad" in pair["rejected"] for pair in pairs)
    assert sorted(sst2.unseen_openings(sentences)) == [f"w{i} and" for i in range(12, 20)]


def test_the_sst2_pipeline_runs_to_its_judge(sentences, capsys):
    models = {"base": tiny.model(), "judge": tiny.model("bert", "encoder", 2)}
    sst2_pipeline.main(sst2_pipeline.Args(sentences, sentences / "out", **models, episodes=32))
    before, after = map(json.loads, capsys.readouterr().out.splitlines()[-2:])
    assert before["prompts"] == after["prompts"] == 8 and before["kl"] == 0


@pytest.mark.parametrize("beta", [0.25, 2.0])
def test_the_best_possible_point_is_that_of_the_optimum_over_all_responses(beta):
    responses = itertools.product(["good0", "dull0", "dull1", "dull2"], repeat=6)  # a quarter of the words are good
    scores = torch.tensor(three_methods.reward([" ".join(words) for words in responses]))
    optimum = (scores.double() / beta).softmax(0)
    expected = (optimum @ (4096 * optimum).log()).item(), (optimum @ scores.double()).item()
    assert three_methods.best_possible(beta) == pytest.approx(expected)


def test_each_of_the_three_methods_raises_the_score_of_unseen_prompts(tmp_path, capsys):
    sizes = {"responses": 1024, "eval_prompts": 128}
    args = three_methods.Args(tmp_path, seeds=(0,), betas=(0.25,), learning_rates=(3e-3,), **sizes)
    three_methods.main(args)
    scores = dict(re.findall(r"(\w+PO) score ([\d.]+)", capsys.readouterr().out))
    assert len(scores) == 3 and all(float(score) > 2 for score in scores.values())  # chance is 1.5 ± 0.1
    assert (tmp_path / "three_methods.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit, match="--output_dir"):
        three_methods.main(args)


def test_the_categories_task_tests_on_unseen_words_and_checks_the_first_word():
    task = verifiable_reward.TASK
    train, test = (task["make_rows"](split, 500) for split in ("train", "test"))
    assert {word for row in train for word in row["choices"]}.isdisjoint(
        word for row in test for word in row["choices"]
    )
    assert all(row["answer"] in task["WORDS"][row["prompt"].split()[-1][:-1]].split() for row in train + test)
    rows, texts = [{"answer": "Peru", "choices": ["Peru", "fox"]}] * 4, [" peru.", " fox, Peru", " Peruvian", ""]
    assert task["correct"](texts, ["Peru"] * 4) == [1, 0, 0, 0]
    assert all(share in verifiable_reward.describe(rows, texts) for share in ("25.0%", "50.0%"))
    assert 400 < sum(task["coin_flip"](["a"] * 1000, ["b"] * 1000)) < 600


def test_gsm8k_checks_the_last_number():
    task = runpy.run_path(str(tiny.ROOT / "recipes/gsm8k/task.py"))
    answer = task["as_row"]({"question": "How many?", "answer": "2 * 600 = 1200\n#### 1,200"})["answer"]
    texts = ["2 * 600 = $1200.", "It is 1,200.00", "1200, or 3", "none", "-1200", "1300-1200"]
    assert task["correct"](texts, [answer] * 6) == [1, 1, 0, 0, 0, 1]


@pytest.mark.parametrize("recipe", ["gsm8k", "categories"])
def test_a_row_without_an_answer_earns_nothing(recipe):
    task = runpy.run_path(str(tiny.ROOT / "recipes" / recipe / "task.py"))
    assert task["correct"](["???", "???"], ["", None]) == [0, 0]
