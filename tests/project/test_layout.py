"""Each script stands alone, and what the scripts of one set have in common is the same code."""

import ast
import itertools
import os
import shutil
import subprocess
import sys
import tokenize
import zipfile

import pytest

import tiny

OWN = {"Args", "main", "parse", "train", "evaluate", "encode_row"}
OWN |= {"ROW_FORMS", "COLUMNS", "OPTIONAL_COLUMNS", "FEATURES", "(SCRIPT, SHOWN)", "RUN_LENGTH", "POSITIVE"}
SHORT = {"sft": (175, 1800), "reward_model": (200, 2100), "ppo": (400, 4400), "dpo": (200, 2200), "grpo": (380, 4200)}
LIMITS = {f"minimal/{name}": size for name, size in SHORT.items()}  # lines and Python tokens
LIMITS |= {"sft": (1508, 14507), "reward_model": (1660, 15991), "ppo": (2225, 21719)}
ALGORITHM = {"Args", "main", "run_batch", "Pair", "preference_loss", "score", "measure", "load_pairs", "Text"}
ALGORITHM |= {"SHOWN", "BAR", "Policy", "Rollout", "roll_out", "update", "evaluate", "average"}


def definitions(script):
    source = (tiny.ROOT / f"{script}.py").read_text(encoding="utf-8")
    lines, found = source.splitlines(), {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = lines[node.lineno - 1 - len(node.decorator_list) : node.end_lineno]
        elif isinstance(node, ast.Assign | ast.AugAssign):
            name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            found[name] = found.get(name, []) + lines[node.lineno - 1 : node.end_lineno]
    return found


@pytest.mark.parametrize("pair", list(itertools.combinations(tiny.SCRIPTS, 2)), ids="-".join)
def test_same_named_helpers_are_identical(pair):
    a, b = map(definitions, pair)
    shared = (a.keys() & b.keys()) - OWN
    assert "Run" in shared and [name for name in shared if a[name] != b[name]] == []


@pytest.mark.parametrize("pair", list(itertools.combinations(SHORT, 2)), ids="-".join)
def test_same_named_helpers_of_the_short_scripts_are_identical(pair):
    a, b = (definitions(f"minimal/{name}") for name in pair)
    shared = (a.keys() & b.keys()) - ALGORITHM
    assert "read_rows" in shared and [name for name in shared if a[name] != b[name]] == []


@pytest.mark.parametrize("pair", [("reward_model", "dpo"), ("ppo", "grpo")], ids="-".join)
def test_a_diff_between_two_algorithms_adds_at_most_60_lines(pair):
    diff = subprocess.run(["diff", *(tiny.ROOT / f"minimal/{name}.py" for name in pair)], capture_output=True).stdout
    assert 0 < diff.count(b"\n>") <= 60


@pytest.mark.parametrize("script", LIMITS)
def test_no_script_is_over_its_size_limit(script):
    with (tiny.ROOT / f"{script}.py").open("rb") as file:
        _, *tokens = (x for x in tokenize.tokenize(file.readline) if x.string.strip() and x.type != tokenize.COMMENT)
    most_lines, most_tokens = LIMITS[script]
    assert tokens[-1].end[0] <= most_lines
    assert len(tokens) <= most_tokens or sys.version_info >= (3, 12)  # which splits an f-string into several tokens


@pytest.mark.parametrize("script", LIMITS)
def test_a_script_carries_only_what_it_uses(script):
    tree = ast.parse((tiny.ROOT / f"{script}.py").read_text(encoding="utf-8"))
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    assert {name for name in definitions(script) if name.isidentifier()} - used <= {"__all__"}


def test_benchmarks_import_only_args_and_main():
    for path in tiny.ROOT.glob("benchmarks/[a-z]*/*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            names = {alias.name for alias in getattr(node, "names", []) if isinstance(alias, ast.alias)}
            assert not (isinstance(node, ast.Import) and names & {*tiny.SCRIPTS}), path
            assert getattr(node, "module", None) not in tiny.SCRIPTS or names <= {"Args", "main"}, path


def run_elsewhere(command, script, folder, python_path=""):
    flags = tiny.flags(script) | (
        {"demo": True, "reward_model_path": tiny.model(labels=1), "reward_label": 0, "num_shared_layers": 1}
        if script == "ppo"
        else {}
    )
    environment = os.environ | {"PYTHONPATH": str(python_path)}
    subprocess.run([*command, *tiny.argv(flags)], cwd=folder, env=environment, check=True)
    return len(tiny.result(flags["output_dir"]).metrics)


def test_a_copy_runs_with_only_the_kernels_beside_it(script, tmp_path):
    shutil.copy(tiny.ROOT / f"{script}.py", tmp_path)
    shutil.copytree(tiny.ROOT / "kernels" / "rlhf_kernels", tmp_path / "rlhf_kernels")
    tree = ast.parse((tmp_path / f"{script}.py").read_text())
    imported = {x.name for node in ast.walk(tree) if isinstance(node, ast.Import) for x in node.names}
    imported |= {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert not imported & {*tiny.SCRIPTS, "kernels"} and tiny.SCRIPTS[script].__all__ == ["Args", "main"]
    assert run_elsewhere([sys.executable, f"{script}.py"], script, tmp_path) == 2


def test_the_wheel_installs_the_console_commands_and_the_short_scripts(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=tiny.ROOT, check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    top = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    assert top == {"sft.py", "reward_model.py", "ppo.py", "minimal", "rlhf_kernels"}
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "-t", site, wheel], check=True)
    assert {path.name for path in site.glob("bin/*")} == {"rlhf-sft", "rlhf-reward-model", "rlhf-ppo"}
    assert run_elsewhere([site / "bin" / "rlhf-ppo"], "ppo", tmp_path, site) == 2
    assert {path.stem for path in site.glob("minimal/*.py")} == set(SHORT)
    flags = tiny.flags("ppo", group_size=2)
    command = [sys.executable, "-m", "minimal.grpo", *tiny.argv(flags)]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    assert len(tiny.result(flags["output_dir"]).metrics) == 2


@pytest.mark.parametrize("script", SHORT)
def test_a_short_script_imports_nothing_of_ours_but_the_kernels(script):
    tree = ast.parse((tiny.ROOT / f"minimal/{script}.py").read_text(encoding="utf-8"))
    imported = {x.name for node in ast.walk(tree) if isinstance(node, ast.Import) for x in node.names}
    imported |= {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert "rlhf_kernels" in imported and not imported & {*SHORT, "minimal", "kernels", None}
