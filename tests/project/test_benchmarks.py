"""The small tools that results rest on."""

import math

import pytest
import torch

import frontier
import judge
import length_bias
import overoptimisation
import plot
import tiny


def test_frontier_matches_the_closed_form_for_a_coin():
    point, p = frontier.trade_off(torch.tensor([[0.0, 1.0] * 3]), beta=1 / math.log(3)), 0.75
    assert point["objective/scores"] == pytest.approx(p)
    assert point["objective/kl"] == pytest.approx(p * math.log(2 * p) + (1 - p) * math.log(2 - 2 * p), abs=1e-6)


def test_curves_are_running_means():
    rows = [{"step": i, "y": i**2} for i in range(5)] + [{"step": 5}]
    assert plot.curve(rows, "step", "y", 2).tolist() == [[0.5, 1.5, 2.5, 3.5], [0.5, 2.5, 6.5, 12.5]]


def test_plot_draws_a_run_and_overwrites_nothing(tmp_path):
    args = plot.Args((tiny.run("ppo", output_dir=str(tmp_path / "$a_b_c$")).folder,), tmp_path / "a.svg")
    plot.main(args)
    assert "objective/kl" in args.output.read_text() and "$a_b_c$" in args.output.read_text()
    with pytest.raises(SystemExit, match="choose another --output"):
        plot.main(args)


@pytest.mark.parametrize("base", [tiny.model(), tiny.model("bert", "encoder")], ids=["decoder", "encoder"])
def test_the_judge_gives_the_score_that_ppo_gives(base):
    reward = str(tiny.run("reward_model", model_name_or_path=base).folder)
    flags = {"reward_model_path": reward, "reward_fn": None, "dataset_eval_split": "train", "eval_samples": 4}
    samples = tiny.run("ppo", total_episodes=0, **flags).samples
    scores = judge.classify(reward, [sample["prompt"] + sample["response"] for sample in samples])[:, 0]
    assert scores.tolist() == pytest.approx([sample["score"] for sample in samples], abs=1e-4)


def test_length_bias_worked_on_paper(tmp_path, capsys):
    (tmp_path / "args.yaml").write_text(f"model_name_or_path: {tiny.model()}")
    pairs = [("x" * 9, "x", 1), ("x" * 9, "x", 1), ("xx", "x", -1), ("x", "y", 0)]
    rows = [{"chosen": a, "rejected": b, "chosen_score": gap, "rejected_score": 0} for a, b, gap in pairs]
    tiny.write_rows(rows, tmp_path / "samples.jsonl")
    length_bias.main(length_bias.Args(tmp_path))
    everything, near = capsys.readouterr().out.splitlines()
    assert "4 pairs, accuracy 62.5% ± 24.2, longer wins 87.5%" in everything and "2 pairs, accuracy 25.0%" in near


def test_overoptimisation_runs_from_labels_to_plot(tmp_path):
    sentences = tiny.write_rows([{"sentence": f"{i:04} and so on"} for i in range(30)])
    models = {"policy": tiny.model(), "gold": tiny.model("bert", "encoder", 2)}
    sizes = {"pairs": (16,), "held_out_pairs": 4, "seeds": (0,), "steps": 2, "export_steps": 1, "eval_samples": 3}
    overoptimisation.main(overoptimisation.Args(sentences, tmp_path, **models, **sizes))
    gold = tiny.read_rows(tmp_path / "gold-seed-0.jsonl")
    assert [point["proxy"] for point in gold] == pytest.approx([point["gold"] for point in gold], abs=1e-4)
    assert abs(gold[0]["kl"]) < 1e-4 < abs(gold[2]["kl"]) and (tmp_path / "overoptimisation.png").exists()
    pair = tiny.read_rows(tmp_path / "pairs-16.jsonl")[0]
    better, worse = judge.classify(models["gold"], [pair["prompt"] + pair[side] for side in ("chosen", "rejected")])[
        :, 1
    ]
    assert better > worse
