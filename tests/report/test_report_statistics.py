"""The table's figures, against sums on paper and against enumeration."""

import math
import random
from itertools import combinations
from statistics import mean, pstdev, stdev

import numpy as np
import pytest
from folders import cells, folder, numbers, scored, table, write_rows

from rlhf_report import draw, read_groups, stats


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def row(name, *folders):
    return cells(table(*folders)[-1])[name]


def test_the_error_is_that_of_the_prompts_means():
    assert row("scores", scored("a", [[1, 1], [0, 0], [1, 0], [0, 1]])) == {"final": "0.500 ± 0.204"}


def test_pass_at_4_with_4_of_16_right():
    assert stats.best_of_k([1] * 4 + [0] * 12, 4) == pytest.approx(0.7280, abs=5e-5)
    found = cells(table(scored("a", [[1] * 4 + [0] * 12]))[0])
    assert (found["pass@4"], found["pass@16"]) == ({"final": "0.728"}, {"final": "1.000"})


def test_best_of_2_from_0_to_3():
    assert stats.best_of_k([2, 0, 3, 1], 2) == pytest.approx(2.3333, abs=5e-5)
    assert row("best of 4", scored("a", [[2, 0, 3, 1]])) == {"final": "3.000"}


@pytest.mark.parametrize("k", range(1, 8))
def test_best_of_k_is_the_mean_over_every_choice(k):
    scores = [0.5, -2, 3, 3, 0, -2, 1]
    assert stats.best_of_k(scores, k) == pytest.approx(mean(map(max, combinations(scores, k))))


def test_best_of_k_does_not_overflow():
    assert stats.best_of_k([1.0] + [0.0] * 2047, 1024) == pytest.approx(0.5)


def test_a_tie_wins_half():
    assert row("win rate against start", scored("a", [[2, 1]], [[1, 0]]))["final"] == "0.875"


def test_wilsons_interval_for_4_of_4():
    assert row("95% over prompts", scored("a", [[1]] * 4))["final"] == "0.510 to 1.000"


def test_an_accuracys_interval_counts_the_pairs_from_an_earlier_error():
    first = {"step": 1, "initial/accuracy": 0.5, "initial/accuracy_stderr": 0.25}
    run = folder("a", [first, {"step": 2, "eval/accuracy": 1.0, "eval/accuracy_stderr": 0.0}])
    assert row("95% over prompts", run)["final"] == "0.510 to 1.000" and row("accuracy", run)["final"] == "1.000"


def test_pairs_of_one_prompt_do_not_count_as_independent():
    wins = [25, 25, 22, 20, 12, 8, 3, 0]  # of each prompt's 25 pairs
    error = pstdev(x / 25 for x in wins) / math.sqrt(8)
    run = folder("a", [{"step": 0, "eval/accuracy": sum(wins) / 200, "eval/accuracy_stderr": error}])
    gaps = [1 if i < won else -1 for won in wins for i in range(25)]
    pairs = [{"step": 0, "chosen": i, "chosen_score": x, "rejected_score": 0} for i, x in enumerate(gaps)]
    write_rows(run / "samples.jsonl", pairs)
    assert row("accuracy", run)["final"] == f"0.575 ± {error:.3f}"
    low, high = numbers(row("95% over prompts", run)["final"])
    assert high - low > 3 * error


def test_the_change_is_paired_by_prompt():
    found = row("scores", scored("a", [[1], [12], [23]], [[0], [10], [20]]))
    assert found["change"] == "+2.000 ± 0.577" and found["start"] == "10.00 ± 5.77"


def test_an_unscored_response_counts_for_nothing():
    found = row("scores", scored("a", [[8, None], [None, None], [2, 4]], [[7, 7], [0, 0], [1, 1]]))
    assert found["final"] == "4.667 ± 2.222"  # the prompts' sums are 10/3 off each way, among 3 scores: √2 · √2 · 10/9


def test_the_table_and_both_curves_agree_where_prompts_repeat():
    run = scored("a", [[1, 1, 1, 0, 1, 1], [0, 0], [0, 1]])
    by_step, by_k = (panel.lines[-1] for panel in draw(read_groups([run]), ["eval/scores", "pass@k"]).axes)
    assert numbers(row("scores", run)["final"])[0] == by_step.get_ydata()[-1] == 0.6
    assert by_k.get_ydata()[0] == pytest.approx(0.6)


def test_pass_at_k_keeps_the_prompts_that_have_an_unscored_response():
    run = scored("a", [[1] + [0] * 6 + [None]] * 14 + [[0] * 7 + [None]] * 6 + [[None] * 8])
    (section,) = table(run)
    assert numbers(cells(section)["pass@8"]["final"]) == pytest.approx([0.7, math.sqrt(0.21 / 19)], abs=1e-3)
    assert "20 × 8" in section.about


def test_the_best_of_more_responses_is_never_lower():
    run = scored("a", [[9, 9, 8, None, None, None, None, None], [1, 0] * 4, [0] * 7 + [None]])
    found = cells(table(run)[0])
    values = [numbers(found[name]["final"])[0] for name in ("scores", "best of 4", "best of 8")]
    curve = list(draw(read_groups([run]), ["best_of_k"]).axes[0].lines[0].get_ydata())
    assert values == sorted(values) and curve == sorted(curve) and len(curve) == 4


def test_a_part_counts_only_the_rows_of_its_task_and_text_is_no_figure():
    parts = [{"reward_fn/math": x, "extra/true": 2, "extra/why": "because"} for x in (1, 0, None)]
    run = folder("a", [{"step": 0, "eval/reward_fn/math": 0.5, "eval/extra/true": 2, "eval/extra/why": None}])
    write_rows(run / "samples.jsonl", [{"step": 0, "prompt": i, **x} for i, x in enumerate(parts)])
    expected = {"reward_fn/math": {"final": "0.500 ± 0.500"}, "extra/true": {"final": "2.000 ± 0.000"}}
    assert cells(table(run)[0]) == expected


def test_prompts_that_read_alike_are_told_apart_by_their_ids():
    samples = [{"step": 0, "prompt": "same", "prompt_id": name, "score": x} for name, x in zip("aabb", (2, 2, 4, 4))]
    write_rows(folder("a", [{"step": 0, "eval/scores": 3}]) / "samples.jsonl", samples)
    assert row("scores", "a") == {"final": "3.000 ± 1.000"}


def test_seeds_shrink_the_error_over_prompts_only_with_prompts_of_their_own():
    shared = [scored(f"a{seed}", [[0], [2]], seed=seed) for seed in range(4)]
    own = [scored(f"b{seed}", [[0], [2]], prefix=seed, seed=seed) for seed in range(4)]
    assert row("scores", *shared)["final"] == "1.000 ± 1.000" and row("scores", *own)["final"] == "1.000 ± 0.500"


def test_the_error_is_the_seeds_where_that_is_larger():
    runs = [scored(f"a{seed}", [[x], [x + 0.2]], seed=seed) for seed, x in enumerate((0, 4))]
    assert row("scores", *runs)["final"] == "2.100 ± 2.000"


@pytest.mark.parametrize("degrees", [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 15, 20, 30, 60, 120, 1000])
def test_students_t_leaves_five_percent_in_the_tails(degrees):
    x = np.linspace(0, stats.t_95(degrees), 10_001)
    scale = math.exp(math.lgamma((degrees + 1) / 2) - math.lgamma(degrees / 2)) / math.sqrt(degrees * math.pi)
    inside = 2 * np.trapezoid(scale * (1 + x**2 / degrees) ** (-(degrees + 1) / 2), x)
    assert inside == pytest.approx(0.95, abs=1e-4) if degrees in stats.T_95 else 0.95 < inside < 0.953


def experiment(gains, noise=0.05):
    """A variant that gains so much in each seed. The prompts differ far more, and each seed has its own."""
    generator, runs, gaps = random.Random(0), [], []
    for seed, gain in enumerate(gains):
        old = [generator.uniform(0, 9) for _ in range(130)]
        gaps.append([gain + noise * (-1) ** i for i in range(130)])
        runs.append(scored(f"old{seed}", [[x] for x in old], prefix=f"{seed}-", seed=seed, beta=0))
        new = [[x + gap] for x, gap in zip(old, gaps[-1])]
        runs.insert(1, scored(f"new{seed}", new, prefix=f"{seed}-", seed=seed, beta=1))  # seeds in the other order
    return table(*runs)[1], gaps


def test_a_variant_is_compared_by_prompt_and_by_seed():
    section, gaps = experiment([0.2, 0.4], noise=0.5)
    by_prompt = 1.98 * math.hypot(*(stdev(x) / math.sqrt(130) for x in gaps)) / 2
    expected = [0.3, 0.2, 0.4, 0.3 - by_prompt, 0.3 + by_prompt, 0.3 - 1.2706, 0.3 + 1.2706]
    assert numbers(" ".join(section.verdict)) == pytest.approx(expected, abs=1e-3)
    assert "paired on 260 prompts" in section.verdict[1]
    assert cells(section)["scores"]["against the baseline"] == "+0.300 ± 0.100"


@pytest.mark.parametrize(
    ("gains", "words"),
    [
        ([0, 0], "Neither is ahead"),
        ([6e-8, 6e-8], "Neither is ahead"),
        ([0.002, 0.002], "Too close to call"),
        ([0.5], '"beta=1" has the better model here, but one seed'),
        ([0.2, 0.4], '"beta=1" is ahead, but that is not sure'),
        ([0.4, 0.41], '"beta=1" is probably better'),
        ([0.3, 0.4, 0.5], '"beta=1" is better'),
        ([-0.3, -0.4, -0.5], '"beta=0" is better'),
    ],
)
def test_the_verdict_claims_no_more_than_the_seeds_show(gains, words):
    assert experiment(gains)[0].verdict[0].startswith(words)


def test_groups_are_paired_on_the_seeds_that_they_share():
    runs = [scored(f"a{seed}", [[10 * seed], [10 * seed]], seed=seed, beta=0) for seed in (1, 2, 3)]
    runs += [scored(f"b{seed}", [[10.1 * seed]] * 2, seed=seed, beta=1) for seed in (1, 2)]
    assert row("scores", *runs)["against the baseline"] == "+0.150 ± 0.050"
    assert "+0.100 in seed 1, +0.200 in seed 2" in table(*runs)[1].verdict[1]


def test_one_shared_seed_does_not_displace_the_others():
    runs = [scored(f"a{seed}", [[x], [x]], seed=seed, beta=0) for seed, x in {0: 0, 1: 6}.items()]
    runs += [scored(f"b{seed}", [[x], [x]], seed=seed, beta=1) for seed, x in {1: 0, 2: 8}.items()]
    assert row("scores", *runs)["against the baseline"] == "+1.000 ± 5.000"


def test_groups_with_other_seeds_and_prompts_are_compared_unpaired():
    runs = [scored(f"a{seed}", [[x], [x]], prefix="a", seed=seed, beta=0) for seed, x in {0: 0, 1: 6}.items()]
    runs += [scored(f"b{seed}", [[x], [x]], prefix="b", seed=seed, beta=1) for seed, x in {2: 0, 3: 8}.items()]
    assert row("scores", *runs)["against the baseline"] == "+1.000 ± 5.000"
    assert "not paired" in table(*runs)[1].verdict[1]


def test_a_lower_loss_is_better_and_other_scripts_are_not_compared():
    runs = [folder(name, [{"step": 1, "eval/loss": x}]) for name, x in {"high": 2, "low": 1}.items()]
    rl, high, low = table(scored("rl", [[1]]), *runs)
    assert low.verdict[0].startswith('"low" is ahead') and rl.verdict == high.verdict == []


@pytest.mark.parametrize(
    ("other", "cause"),
    [({"temperature": 2}, "--temperature"), ({"files": {"reward_fn.py": "b"}}, "reward's code"), ({"beta": 1}, None)],
)
def test_scores_that_are_measured_differently_get_a_warning(other, cause):
    flags = {"temperature": 1, "beta": 0, "files": {"reward_fn.py": "a"}}
    notes = table(scored("a", [[1], [2]], **flags), scored("b", [[3], [5]], **flags | other))[1].notes
    assert cause in notes[0] if cause else notes == []


def test_a_seed_that_diverged_is_not_replaced_by_its_last_good_step():
    rows = [[{"step": 1, "eval/loss": 5}, {"step": 2, "eval/loss": x}] for x in (1, math.nan)]
    runs = [folder(f"a{seed}", rows[seed], seed=seed) for seed in (0, 1)]
    assert row("loss", *runs) == {"final": "1.000 (1 of 2 runs)"}


def test_a_run_without_an_evaluation_shows_its_first_and_last_batch():
    run = folder("a", [{"step": i, "objective/scores": 2 * i} for i in (1, 2, 3)])
    assert row("objective/scores", run) == {"start": "2.000", "final": "6.000", "change": "+4.000"}
