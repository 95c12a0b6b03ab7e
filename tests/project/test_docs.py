"""The docs name only flags, functions, tests and files that exist, and their commands and examples work."""

import ast
import re
import shlex
from dataclasses import fields

import pytest
import torch

import tiny
from rlhf_kernels import masked_gae

PAGES = [tiny.ROOT / "README.md", tiny.ROOT / "recipes/README.md", *sorted(tiny.ROOT.glob("docs/*.md"))]
FOLDERS = ["", "kernels/rlhf_kernels/**", "tests/**", "benchmarks", "benchmarks/[a-z]*", "recipes/*", "tools/**"]
FILES = [path for folder in FOLDERS for kind in ("py", "diff") for path in tiny.ROOT.glob(f"./{folder}/*.{kind}")]
CODE = "\n".join(path.read_text(encoding="utf-8") for path in FILES if path.name != "test_docs.py")
TORCHRUN = {"nproc-per-node", "shutdown-timeout", "max-restarts"}
REPORT = "tools/rlhf_report/command.py"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(tiny.ROOT)))


def benchmark_flags(name):
    """The fields of its `Args`, or else the parameters of its `main`."""
    source = (tiny.ROOT / name).read_text(encoding="utf-8")
    nodes = {getattr(node, "name", None): node for node in ast.parse(source).body}
    if "Args" in nodes:
        return {line.target.id for line in nodes["Args"].body if isinstance(line, ast.AnnAssign)}
    return {x.arg for x in nodes["main"].args.args} if "main" in nodes else set()


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--(?:no-)?([a-z][\w-]*)", text))


def invented_flags(text):
    """In a benchmark's command, only its own flags count. Beside it, they count only if the text names it."""
    commands = re.findall(r"^python ((?:benchmarks|recipes)/[\w/]+\.py)(.*)", text.replace("\\\n", " "), re.MULTILINE)
    invented = {flag for name, flags in commands for flag in flags_in(flags) - benchmark_flags(name)}
    known = {field.name for module in tiny.SCRIPTS.values() for field in fields(module.Args)}
    known |= TORCHRUN | {"help"} | (benchmark_flags(REPORT) if "rlhf-report" in text else set())
    known |= {flag for name in re.findall(r"(?:benchmarks|recipes)/[\w/]+\.py", text) for flag in benchmark_flags(name)}
    for name in re.findall(r"recipes/variants/\w+\.diff", text):
        known |= set(re.findall(r"^\+    (\w+): .* = ", (tiny.ROOT / name).read_text(encoding="utf-8"), re.MULTILINE))
    return invented | flags_in(text) - known


def ours(page):
    """The page without TRL's flags, which are in the first column of their table."""
    text = page.read_text(encoding="utf-8")
    return re.sub(r"^\| (GRPO's )?`[a-z][^|]*", "", text, flags=re.MULTILINE) if page.name == "trl.md" else text


def test_an_invented_flag_is_noticed():
    text = "--seed, --tokenizer, --rounds and --groups\npython recipes/parity/run.py --seed 2 --batch_size 1"
    assert invented_flags(text) == {"tokenizer", "rounds", "groups", "batch_size"}


@each_page
def test_flags_and_names_exist(page):
    assert invented_flags(ours(page)) == set()
    names = set(re.findall(r"`(\w+_\w+)`", ours(page))) - {path.stem for path in FILES}
    assert names - set(re.findall(r"\w+", CODE)) == set()
    assert {name for name in names if name.startswith("test_") and f"def {name}(" not in CODE} == set()


@each_page
def test_files_and_links_exist(page):
    files = re.findall(r"\b(?:recipes|benchmarks|tests|kernels|tools)/[\w/]+(?:\.\w+)?", ours(page))
    assert [name for name in files if not (tiny.ROOT / name).exists()] == []
    for target, heading in re.findall(r"\]\(([\w./-]*)(?:#([a-z][\w-]*|L\d+))?\)", ours(page)):
        path = page.parent / target if target else page
        assert path.exists()
        if heading and path.suffix == ".md":
            titles = re.findall("^#+ (.*)", path.read_text(encoding="utf-8").lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@each_page
def test_commands_parse(page, monkeypatch):
    monkeypatch.chdir(tiny.ROOT)
    command = rf"(python|rlhf-run|-m rlhf_run) ({'|'.join(tiny.SCRIPTS)})\w*\.py (--[^&`\n]*)"
    text = re.sub(r"runs/\S+/args\.yaml", "recipes/tiny/grpo.yaml", ours(page))  # which an earlier command writes
    for launcher, script, flags in re.findall(command, text.replace("\\\n", " ")):
        module = (tiny.PLAIN if launcher == "python" else tiny.SCRIPTS)[script]
        assert module.parse(shlex.split(flags.replace("$seed", "0"), comments=True)).model_name_or_path


def words(pages):
    return sum(len(page.read_text(encoding="utf-8").split()) for page in pages)


def test_the_manual_is_short_and_its_first_part_needs_none_of_the_runners_pages():
    first = [tiny.ROOT / f"docs/{name}.md" for name in ("papers", "data", "rewards", "metrics", "changing")]
    assert words([tiny.ROOT / "README.md", *first]) <= 4000
    assert words([*PAGES, tiny.ROOT / "benchmarks/README.md"]) < 9000
    for page in first:
        assert not re.search(r"\((runner|scaling|runs|more_\w+)\.md", page.read_text(encoding="utf-8"))


def examples(page):
    return re.findall(r"```python\n(.*?)```", ours(tiny.ROOT / page), re.DOTALL)


def test_the_readme_quotes_real_code():
    excerpt = examples("README.md")[0]
    source = [line.strip() for line in (tiny.ROOT / "grpo.py").read_text(encoding="utf-8").splitlines()]
    assert "\n".join(line.strip() for line in excerpt.splitlines()) in "\n".join(source)


def test_the_readmes_chat_runs_on_a_trained_model(capsys):
    folder = tiny.run("ppo", model_name_or_path=tiny.model(kind="chat")).folder
    exec(examples("README.md")[1].replace("runs/tiny-ppo", str(folder)), names := {})
    assert len(names["answers"]) == 1 and names["answers"][0]["generated_text"] in capsys.readouterr().out
    chat = [{"role": "user", "content": "Hello?"}]
    assert names["chat"](chat, max_new_tokens=4)[0]["generated_text"][-1]["role"] == "assistant"


def test_the_readme_gives_each_scripts_length_and_where_its_method_ends(script):
    lines = (tiny.ROOT / f"{script}.py").read_text(encoding="utf-8").splitlines()
    end = next(number for number, line in enumerate(lines, 1) if line.startswith("# ==== The method ends"))
    assert f"| {len(lines)} | [{end}]({script}.py#L{end})" in (tiny.ROOT / "README.md").read_text(encoding="utf-8")


def test_the_loop_that_explains_gae_gives_the_kernels_advantages():
    (code,) = examples("docs/papers.md")
    exec(code, names := {"rewards": [0.5, -1.0, 2.0], "values": [0.3, 0.1, -0.4], "gamma": 0.9, "lam": 0.8})
    rewards, values = (torch.tensor([names[key]]) for key in ("rewards", "values"))
    assert names["advantages"] == pytest.approx(masked_gae(rewards, values, torch.ones(1, 3), 0.9, 0.8)[0][0].tolist())


def test_the_example_reward_gives_no_credit_for_an_empty_answer():
    inputs = ["<answer>4</answer>", "<answer></answer>", "<answer>None</answer>", "4"], ["4", "", None, "4"]
    exec(examples("docs/rewards.md")[0], names := {})
    assert names["reward"](*inputs) == [1, 0, 0, 0]
    exec(examples("docs/more_rewards.md")[0], names)
    assert names["reward"](*inputs) == {"right": [1, 0, 0, 0], "format": [0.5, 0.5, 0.5, 0]}


def test_the_example_that_scores_texts_gives_the_runs_own_scores():
    code = examples("docs/rewards.md")[1]
    rows = [{"prompt": "2 + 2 =", "chosen": " 4", "rejected": " 5"}]
    out = tiny.run(
        "reward_model", rows, dataset_eval_split="train", eval_samples=1, normalize_on="all", normalize_std=True
    )
    exec(code.replace("runs/tiny-reward", str(out.folder)), names := {})
    expected = [out.samples[0]["chosen_score"], out.samples[0]["rejected_score"]]
    assert names["scores"].tolist() == pytest.approx(expected, abs=1e-4)
