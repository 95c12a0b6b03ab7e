"""Each script is short and stands alone, what the scripts have in common is the same code, and the runner is apart."""

import ast
import difflib
import graphlib
import importlib.util
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from dataclasses import fields
from functools import cache

import pytest
from packaging.requirements import Requirement

import tiny
from rlhf_run import second_part

CAPS = {"sft": (600, 150), "reward_model": (650, 190), "dpo": (650, 190), "grpo": (870, 245), "ppo": (940, 295)}
PACKAGES = {"torch", "transformers", "datasets", "tyro", "numpy", "yaml", "tqdm", "rlhf_kernels"}
RUNNER = sorted((tiny.ROOT / "tools/rlhf_run").rglob("*.py"))
SHARED = "# ---- Text and data. From here on, all five scripts are the same."
OWN = {"SCRIPT", "SHOWN", "Args", "train", "evaluate", "Row", "Policy", "Models"}  # may differ between any two
ALSO_OWN = {
    ("reward_model", "dpo"): {"preference_loss"},
    ("reward_model", "ppo"): {"RewardModel"},
    ("reward_model", "grpo"): {"RewardModel"},
    ("ppo", "grpo"): {"Rollout", "roll_out"},
}


@cache
def source(script):
    return (tiny.ROOT / f"{script}.py").read_text(encoding="utf-8")


@cache
def nodes(script):
    return list(ast.walk(ast.parse(source(script))))


@cache
def definitions(script):
    """The numbers of the lines of each function, class and constant."""
    found = {}
    for node in nodes(script)[0].body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = range(node.lineno - len(node.decorator_list), node.end_lineno + 1)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names = [x.id for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
            found |= dict.fromkeys(names, range(node.lineno, node.end_lineno + 1))
    return found


def shared_lines(script):
    text = source(script)
    return range(text[: text.index(SHARED)].count("\n") + 1, text.count("\n") + 1)


def difference(pair, places):
    """A diff of these lines of two scripts, headed by where they start. It is empty if they are the same."""
    texts = [source(script).splitlines()[lines.start - 1 : lines.stop - 1] for script, lines in zip(pair, places)]
    names = [f"{script}.py:{lines.start}" for script, lines in zip(pair, places)]
    return "\n".join(difflib.unified_diff(*texts, *names, lineterm="", n=1))


def test_a_script_and_its_method_are_within_their_caps(script):
    whole, method = CAPS[script]
    assert len(source(script).splitlines()) <= whole
    assert second_part.line_of(source(script).encode()) <= method


def test_no_lines_are_saved_by_density(script):
    """Ruff holds the rest, as long as no comment turns it off."""
    starts = [node.lineno for node in nodes(script) if isinstance(node, ast.stmt)]
    assert len(starts) == len(set(starts)), "a line has several statements"
    assert max(map(len, source(script).splitlines())) <= 120
    assert not re.search(r"# *(fmt:|noqa|ruff:)", source(script))


def test_the_runner_is_within_its_caps():
    lengths = {path: len(path.read_bytes().splitlines()) for path in RUNNER}
    assert sum(lengths.values()) <= 4500
    assert {path: n for path, n in lengths.items() if n > 320} == {}


@pytest.mark.parametrize("script", [name for name in tiny.PLAIN if name != "sft"])
def test_the_last_part_is_the_same_text(script):
    pair = ("sft", script)
    if found := difference(pair, [shared_lines(name) for name in pair]):
        pytest.fail(found)


@pytest.mark.parametrize("pair", list(itertools.combinations(tiny.PLAIN, 2)), ids="-".join)
def test_definitions_of_the_same_name_are_identical(pair):
    a, b = map(definitions, pair)
    found = {name: difference(pair, [a[name], b[name]]) for name in sorted((a.keys() & b.keys()) - OWN)}
    assert all(found.pop(name) for name in ALSO_OWN.get(pair, [])), "ALSO_OWN excuses what is the same"
    if any(found.values()):
        pytest.fail("\n\n".join(f"`{name}` differs:\n{text}" for name, text in found.items() if text))


@cache
def used(script):
    return {node.id for node in nodes(script) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def test_a_script_carries_only_what_it_uses(script):
    """The last part is the same text in all, so what it defines needs a use in only one."""
    for name, lines in definitions(script).items():
        users = tiny.PLAIN if lines.start in shared_lines(script) else [script]
        assert any(name in used(user) for user in users), name


def test_a_script_imports_only_its_few_packages_and_the_standard_library(script):
    imported = {x.name for node in nodes(script) if isinstance(node, ast.Import) for x in node.names}
    imported |= {"." * node.level + (node.module or "") for node in nodes(script) if isinstance(node, ast.ImportFrom)}
    assert {name.split(".")[0] for name in imported} - sys.stdlib_module_names <= PACKAGES


def test_no_check_is_an_assert_which_python_o_would_skip():
    for path in [*RUNNER, *(tiny.ROOT / f"{script}.py" for script in tiny.PLAIN)]:
        assert [x.lineno for x in ast.walk(ast.parse(path.read_bytes())) if isinstance(x, ast.Assert)] == [], path


def runner_imports():
    """For each of the runner's modules, the others and the scripts that it imports, if only for their types."""
    paths = {".".join(path.relative_to(tiny.ROOT / "tools").with_suffix("").parts): path for path in RUNNER}
    graph = {}
    for name, path in paths.items():
        found = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                found |= {x.name for x in node.names}
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                found |= {base, *(f"{base}.{x.name}" for x in node.names)}
        graph[name] = found & {*paths, *tiny.PLAIN}
    return graph


def test_the_runners_imports_point_one_way():
    graph = runner_imports()
    del graph["rlhf_run.seam"]  # only mypy reads it, to hold the scripts and the runner to one interface
    assert "rlhf_run.stages.ppo" in graph["rlhf_run.script"]
    graphlib.TopologicalSorter(graph).prepare()  # its error names the modules of a cycle
    folders = {}
    for name, imported in graph.items():
        assert not imported & tiny.PLAIN.keys(), name
        own = name.split(".")[1]
        folders.setdefault(own, set()).update({other.split(".")[1] for other in imported} - {own})
    graphlib.TopologicalSorter(folders).prepare()


def test_runner_flags_are_just_the_flags_that_only_the_runner_has():
    added = set()
    for script, module in tiny.PLAIN.items():
        added |= {x.name for x in fields(tiny.SCRIPTS[script].Args)} - {x.name for x in fields(module.Args)}
    patterns = tiny.PLAIN["sft"].RUNNER_FLAGS.split()
    own = {x.name for module in tiny.PLAIN.values() for x in fields(module.Args)}
    assert {name for name in added | own if re.fullmatch("|".join(patterns), name)} == added
    assert [x for x in patterns if not any(re.fullmatch(x, name) for name in added)] == []


def test_the_runner_knows_the_second_part_of_each_script(script):
    known = json.loads(second_part.KNOWN.read_bytes())[script]
    unknown = [name for name, x in second_part.digests(source(script).encode()).items() if x not in known.get(name, [])]
    assert not unknown, f"{script}.py has changed {unknown}: run `python tests/project/record_second_parts.py`"


def test_experiments_use_only_args_and_main():
    for path in tiny.ROOT.glob("benchmarks/experiments/*.py"):
        found = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        ours = {x.name for node in found if isinstance(node, ast.Import) for x in node.names} & tiny.SCRIPTS.keys()
        for node in found:
            if isinstance(node, ast.ImportFrom) and node.module in tiny.SCRIPTS:
                assert {alias.name for alias in node.names} <= {"Args", "main"}, path
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ours:
                assert node.attr in ("Args", "main"), path


@pytest.mark.parametrize("extra", ["lora", "quant"])
def test_the_extras_rule_out_a_peft_that_transformers_refuses(extra):
    extras = tomllib.loads((tiny.ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    (peft,) = (x for x in map(Requirement, extras[extra]) if x.name == "peft")
    assert "0.21.0" not in peft.specifier  # transformers 5.27, our oldest, asks for 0.22


RUN_COPIES = """
import json, os, runpy, sys
for script, words in json.loads(sys.argv[1]).items():
    sys.argv = [f"{script}.py", *words]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as refusal:
        print("refused:", refusal)
print("kernels:", os.path.relpath(sys.modules["rlhf_kernels"].__file__))
"""


def test_copies_run_with_only_the_kernels_beside_them_also_under_python_o(tmp_path):
    """One interpreter runs them all, since each start takes ten seconds."""
    shutil.copytree(tiny.ROOT / "kernels" / "rlhf_kernels", tmp_path / "rlhf_kernels")
    flags = {f"{script}_copy": tiny.flags(script) for script in tiny.SCRIPTS}
    flags["ppo_refused"] = tiny.flags("ppo", num_ppo_epochs=0)
    for name in flags:
        shutil.copy(tiny.ROOT / f"{name.rpartition('_')[0]}.py", tmp_path / f"{name}.py")
    commands = json.dumps({name: tiny.argv(values) for name, values in flags.items()})
    environment = os.environ | {"PYTHONPATH": ""}
    done = subprocess.run(
        [sys.executable, "-O", "-c", RUN_COPIES, commands],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert [len(tiny.result(flags[f"{script}_copy"]["output_dir"]).metrics) for script in tiny.SCRIPTS] == [2] * 5
    refusal, kernels = done.stdout.splitlines()[-2:]
    assert refusal.startswith("refused:") and "--num_ppo_epochs" in refusal
    assert kernels == "kernels: " + os.path.join("rlhf_kernels", "__init__.py")


RUN_COMMANDS = """
import json, runpy, sys
site = sys.argv[1]
for command, words in json.loads(sys.argv[2]).items():
    sys.argv = [f"{site}/bin/{command}", *words]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        assert not end.code, end.code
ours = [x.__file__ for name, x in sys.modules.items() if name.startswith(("rlhf_", "script_"))]
assert ours and all(path.startswith(site) or path.endswith("mine.py") for path in ours), ours
"""


def test_the_wheel_has_seven_commands_that_need_no_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=tiny.ROOT, check=True)
    (wheel,), site = tmp_path.glob("*.whl"), tmp_path / "site"
    top = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    assert top == {"rlhf_kernels", "rlhf_report", "rlhf_run", *(f"{script}.py" for script in tiny.SCRIPTS)}
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "-t", site, wheel], check=True)
    commands = {"rlhf-" + script.replace("_", "-"): script for script in tiny.SCRIPTS}
    assert {path.name for path in site.glob("bin/*")} == {"rlhf-report", "rlhf-run", *commands}

    runs = {command: tiny.flags(script) for command, script in commands.items()} | {"rlhf-run": tiny.flags("dpo")}
    runs["rlhf-ppo"] |= {"demo": True, "dataset_name": None}  # the demo's own prompts
    runs["rlhf-ppo"] |= {"reward_model_path": tiny.model(labels=1), "reward_label": 0, "num_shared_layers": 1}
    words = {command: tiny.argv(flags) for command, flags in runs.items()}
    words["rlhf-run"].insert(0, str(shutil.copy(site / "dpo.py", tmp_path / "mine.py")))
    words["rlhf-report"] = [runs["rlhf-ppo"]["output_dir"]]
    program = [sys.executable, "-c", RUN_COMMANDS, site, json.dumps(words)]
    subprocess.run(program, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    for command, script in (commands | {"rlhf-run": "dpo"}).items():
        out = tiny.result(runs[command]["output_dir"])
        assert len(out.metrics) == 2 and (out.folder / "script.py").read_text(encoding="utf-8") == source(script)
    assert "<td>" in (tmp_path / "report.html").read_text(encoding="utf-8")
