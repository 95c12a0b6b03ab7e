"""The docs name only flags, functions, tests and files that exist, and their commands and examples work."""

import ast
import re
import shlex
from dataclasses import fields

import pytest
import tyro

import tiny
from minimal import dpo, grpo, ppo, reward_model, sft

SHORT = {"sft": sft, "reward_model": reward_model, "ppo": ppo, "dpo": dpo, "grpo": grpo}
PAGES = [tiny.ROOT / "README.md", *sorted(tiny.ROOT.glob("docs/*.md"))]
FOLDERS = ["", "minimal", "kernels/rlhf_kernels/**", "tests/**", "benchmarks", "benchmarks/[a-z]*", "recipes/*"]
FILES = [path for folder in FOLDERS for kind in ("py", "diff") for path in tiny.ROOT.glob(f"./{folder}/*.{kind}")]
CODE = "\n".join(path.read_text(encoding="utf-8") for path in FILES if path.name != "test_docs.py")
TORCHRUN = {"nproc-per-node", "shutdown-timeout"}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def benchmark_flags(name):
    """The fields of its `Args`, or else the parameters of its `main` and what it gives to argparse."""
    source = (tiny.ROOT / name).read_text(encoding="utf-8")
    nodes = {getattr(node, "name", None): node for node in ast.parse(source).body}
    if "Args" in nodes:
        return {line.target.id for line in nodes["Args"].body if isinstance(line, ast.AnnAssign)}
    return {x.arg for x in nodes["main"].args.args} | set(re.findall(r'add_argument\("--(\w+)', source))


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--(?:no-)?([a-z][\w-]*)", text))


def invented_flags(text):
    """In a benchmark's command, only its own flags count. Beside it, they count only if the text names it."""
    commands = re.findall(r"^python (benchmarks/[\w/]+\.py)(.*)", text.replace("\\\n", " "), re.MULTILINE)
    invented = {flag for name, flags in commands for flag in flags_in(flags) - benchmark_flags(name)}
    known = {field.name for module in [*tiny.SCRIPTS.values(), dpo, grpo] for field in fields(module.Args)}
    known |= TORCHRUN | {"help"}
    known |= {flag for name in re.findall(r"benchmarks/[\w/]+\.py", text) for flag in benchmark_flags(name)}
    for name in re.findall(r"recipes/variants/\w+\.diff", text):
        known |= set(re.findall(r"^\+    (\w+): .* = ", (tiny.ROOT / name).read_text(encoding="utf-8"), re.MULTILINE))
    return invented | flags_in(text) - known


def ours(page):
    """The page without TRL's commands, and without TRL's flags in the first column of its table."""
    text = re.sub(r"# TRL\n.*?# here", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    return re.sub(r"^\| `[a-z][^|]*", "", text, flags=re.MULTILINE) if page.name == "trl.md" else text


def test_an_invented_flag_is_noticed():
    text = "--seed, --tokenizer, --rounds and --groups\npython benchmarks/plot.py --smooth 2 --batch_size 1"
    assert invented_flags(text) == {"tokenizer", "rounds", "groups", "batch_size"}


@each_page
def test_flags_and_names_exist(page):
    assert invented_flags(ours(page)) == set()
    names = set(re.findall(r"`(\w+_\w+)`", ours(page)))
    assert names - set(re.findall(r"\w+", CODE)) - {"WANDB_ENTITY"} == set()
    assert {name for name in names if name.startswith("test_") and f"def {name}(" not in CODE} == set()


@each_page
def test_files_and_links_exist(page):
    files = re.findall(r"\b(?:recipes|benchmarks|tests|kernels|minimal)/[\w/]+(?:\.\w+)?", ours(page))
    assert [name for name in files if not (tiny.ROOT / name).exists()] == []
    for target, heading in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", ours(page)):
        path = page.parent / target if target else page
        assert path.exists()
        if heading:
            titles = re.findall("^#+ (.*)", path.read_text(encoding="utf-8").lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@each_page
def test_commands_parse(page):
    text = ours(page).replace("\\\n", " ")
    for script, flags in re.findall(
        r"^(?:python|torchrun \S+ \d+) (sft|reward_model|ppo)\.py (.*)", text, re.MULTILINE
    ):
        words = [str(tiny.ROOT / x) if x.startswith("recipes/") else x for x in shlex.split(flags, comments=True)]
        words = [f"{tiny.ROOT}/tests/released/{script}/args.yaml" if x.endswith("args.yaml") else x for x in words]
        assert tiny.SCRIPTS[script].parse(words).model_name_or_path
    for script, flags in re.findall(r"^python minimal/(\w+)\.py ([^&\n]*)", text, re.MULTILINE):
        assert tyro.cli(SHORT[script].Args, args=shlex.split(flags), use_underscores=True).model_name_or_path


def test_the_readme_quotes_real_code():
    (excerpt,) = re.findall(r"```python\n(.*?)```", ours(tiny.ROOT / "README.md"), re.DOTALL)
    assert excerpt in (tiny.ROOT / "minimal/dpo.py").read_text()


def test_the_example_that_scores_texts_gives_the_runs_own_scores():
    (code,) = re.findall(r"```python\n(from transformers.*?)```", ours(tiny.ROOT / "docs/data.md"), re.DOTALL)
    rows = [{"prompt": "2 + 2 =", "chosen": " 4", "rejected": " 5"}]
    out = tiny.run(
        "reward_model", rows, dataset_eval_split="train", eval_samples=1, normalize_on="all", normalize_std=True
    )
    exec(code.replace("runs/tiny-reward", str(out.folder)), names := {})
    expected = [out.samples[0]["chosen_score"], out.samples[0]["rejected_score"]]
    assert names["scores"].tolist() == pytest.approx(expected, abs=1e-4)
