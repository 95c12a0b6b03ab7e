"""Each script stands alone, and what the three have in common is the same code."""

import ast
import itertools
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

import tiny

OWN = {"Args", "main", "parse", "train", "evaluate", "encode_row"}
OWN |= {"ROW_FORMS", "COLUMNS", "OPTIONAL_COLUMNS", "FEATURES", "(SCRIPT, SHOWN)", "RUN_LENGTH", "POSITIVE"}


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


def test_a_script_carries_only_what_it_uses(script):
    tree = ast.parse((tiny.ROOT / f"{script}.py").read_text(encoding="utf-8"))
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    assert {name for name in definitions(script) if name.isidentifier()} - used == {"__all__"}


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


def test_the_wheel_installs_the_console_commands(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=tiny.ROOT, check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    top = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    assert top == {"sft.py", "reward_model.py", "ppo.py", "rlhf_kernels"}
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "-t", site, wheel], check=True)
    assert {path.name for path in site.glob("bin/*")} == {"rlhf-sft", "rlhf-reward-model", "rlhf-ppo"}
    assert run_elsewhere([site / "bin" / "rlhf-ppo"], "ppo", tmp_path, site) == 2
