"""benchmarks/plot.py draws runs alike only if they are seeds of one experiment, and says how the others differ."""

from pathlib import Path

import pytest
import yaml
from matplotlib.figure import Figure

import plot
import tiny


@pytest.fixture
def legend(tmp_path, monkeypatch):
    """Plots folders, given with their settings. Returns each label with the folders that are drawn in its style."""
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    monkeypatch.chdir(tmp_path)

    def legend(runs):
        for i, (name, settings) in enumerate(runs.items()):
            (tmp_path / name).mkdir(parents=True)
            tiny.write_rows([{"step": 1, "y": i}], tmp_path / name / "metrics.jsonl")
            if settings is not None:
                (tmp_path / name / "args.yaml").write_text(yaml.safe_dump(settings | {"output_dir": name}))
        plot.main(plot.Args(tuple(map(Path, runs)), y=("y",)))
        (key,), (panel,) = figures[0].legends, figures[0].axes
        drawn = {list(runs)[int(line.get_ydata()[0])]: style(line) for line in panel.lines}
        entries = zip(key.get_texts(), key.get_lines(), strict=True)
        return {text.get_text(): [name for name in drawn if drawn[name] == style(line)] for text, line in entries}

    return legend


def style(line):
    return line.get_color(), line.get_linestyle()


def test_a_sweep_is_labelled_by_the_flags_that_differ(legend):
    runs = {f"kl-{kl}": {"kl_coef": kl, "lam": 0.95, "seed": kl, "use_peft": kl > 1} for kl in (1, 5)}
    assert legend(runs) == {"kl_coef=1, use_peft=False": ["kl-1"], "kl_coef=5, use_peft=True": ["kl-5"]}


def test_seeds_are_grouped_whatever_their_folders_are_called(legend):
    runs = {"a": {"lam": 1, "seed": 0}, "a-1": {"lam": 0.5, "seed": 1}, "b": {"seed": 2, "lam": 1.0}}
    assert legend(runs) == {"lam=1 (2 runs)": ["a", "b"], "lam=0.5": ["a-1"]}


def test_folders_without_settings_stand_alone_under_their_names(legend):
    runs = {"ours-0": {"lam": 1, "seed": 0}, "ours-1": {"lam": 1, "seed": 1}, "trl-0": None, "trl-1": None}
    assert legend(runs) == {"ours-0, ours-1": ["ours-0", "ours-1"], "trl-0": ["trl-0"], "trl-1": ["trl-1"]}


def test_folders_of_one_name_are_told_apart_by_their_paths(legend):
    assert legend({"a/out": None, "b/out": None}) == {"a/out": ["a/out"], "b/out": ["b/out"]}


def test_runs_of_scripts_with_different_flags_are_named_and_never_grouped(legend):
    runs = {"ppo": {"kl_coef": 1, "lam": 1}, "grpo": {"kl_coef": 2, "group_size": 8}, "bare": {"kl_coef": 1}}
    assert legend(runs) == {"ppo: kl_coef=1": ["ppo"], "grpo: kl_coef=2": ["grpo"], "bare: kl_coef=1": ["bare"]}


def test_a_sweep_with_more_runs_than_colours_draws_no_two_alike(legend):
    assert legend({f"run-{i}": {"lam": i} for i in range(12)}) == {f"lam={i}": [f"run-{i}"] for i in range(12)}


def test_curves_are_running_means():
    rows = [{"step": i, "y": i**2} for i in range(5)] + [{"step": 5}]
    assert plot.curve(rows, "step", "y", 2).tolist() == [[0.5, 1.5, 2.5, 3.5], [0.5, 2.5, 6.5, 12.5]]


@pytest.mark.parametrize("end", ["", "\n", "\n\n", '\n{"step": 3, "y'])
def test_blank_lines_and_a_half_written_last_line_are_passed_over(end, tmp_path):
    (tmp_path / "metrics.jsonl").write_bytes(('\n{"step": 1}\r\n \r\n{"step": 2}' + end).encode())
    assert plot.read_metrics(tmp_path) == [{"step": 1}, {"step": 2}]


@pytest.mark.parametrize(
    ("name", "text"), [("metrics.jsonl", '{"step"\n{"step": 2}\n'), ("args.yaml", "a: [1"), ("args.yaml", "- a")]
)
def test_a_broken_file_is_named(name, text, tmp_path):
    tiny.write_rows([{"step": 1}], tmp_path / "metrics.jsonl")
    (tmp_path / name).write_text(text)
    with tiny.refused(tmp_path / name):
        plot.main(plot.Args((tmp_path,), tmp_path / "a.svg", y=("step",)))


def test_plot_draws_a_run_and_overwrites_nothing(tmp_path):
    args = plot.Args((tiny.run("ppo", output_dir=str(tmp_path / "_$a_b_c$")).folder,), tmp_path / "a.svg")
    plot.main(args)
    assert "objective/kl" in args.output.read_text() and "_$a_b_c$" in args.output.read_text()
    with tiny.refused("--output"):
        plot.main(args)
