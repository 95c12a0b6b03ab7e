"""The samples that the page shows: the first few of a group's first run, so that none is picked for its score."""

from dataclasses import dataclass

from rlhf_report.groups import Group
from rlhf_report.runs import Run, by_prompt, read_samples

MAX_PROMPTS = 5
MAX_RESPONSES = 4  # to a held-out prompt, before and after
MAX_TRAINING_GROUPS = 3
MAX_GROUP_SIZE = 16
MAX_FACTS = 20
MAX_TEXT = 3000  # characters
MAX_FACT = 300
NOT_FACTS = {"step", "prompt", "prompt_id", "response", "row", "reward_fn_score"}


@dataclass
class Response:
    text: str
    facts: dict[str, str]  # its score, the score's parts, logged extras and so on


@dataclass
class Card:
    prompt: str
    facts: dict[str, str]  # the other columns of the prompt's row
    columns: dict[str, list[Response]]  # by title


def shortened(value: object, limit: int) -> str:
    """A response's end often has its answer, so the middle is left out."""
    text = str(value)
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [… {len(text) - limit:,} characters left out …] {text[-limit // 2 :]}"


def as_facts(values: dict) -> dict[str, str]:
    facts = {}
    for name, value in list(values.items())[:MAX_FACTS]:
        if isinstance(value, float):
            value = f"{value:z.4g}"
        facts[shortened(name, MAX_FACT)] = "none" if value is None else shortened(value, MAX_FACT)
    return facts


def responses(samples: list[dict], limit: int) -> list[Response]:
    found = []
    for sample in samples[:limit]:
        hidden = NOT_FACTS - {"reward_fn_score"} if "reward_model_score" in sample else NOT_FACTS
        facts = as_facts({name: value for name, value in sample.items() if name not in hidden})
        found.append(Response(shortened(sample.get("response", ""), MAX_TEXT), facts))
    return found


def card(sample: dict, columns: dict[str, list[Response]]) -> Card:
    row = sample.get("row")
    others = {name: value for name, value in row.items() if name != "prompt"} if isinstance(row, dict) else {}
    columns = {title: shown for title, shown in columns.items() if shown}
    return Card(shortened(sample.get("prompt", ""), MAX_TEXT), as_facts(others), columns)


def pair_card(pair: dict, step: int) -> Card:
    columns = {}
    for side in ("chosen", "rejected"):
        facts = as_facts({"score": pair.get(f"{side}_score")})
        columns[f"{side}, step {step}"] = [Response(shortened(pair.get(side, ""), MAX_TEXT), facts)]
    return Card("", {}, columns)


def held_out_cards(run: Run) -> list[Card]:
    """DPO's samples are of two kinds: scored pairs, and responses to a prompt."""
    step, before = run.evaluated_step, by_prompt(run.first_samples if run.evaluated_step else [])
    latest = run.samples.get(step, []) if run.evaluations else []
    cards = [pair_card(sample, step) for sample in latest if "chosen" in sample][:MAX_PROMPTS]
    for prompt, samples in list(by_prompt(latest).items())[:MAX_PROMPTS]:
        columns = {"before training": responses(before.get(prompt, []), MAX_RESPONSES)}
        columns[f"at step {step}"] = responses(samples, MAX_RESPONSES)
        cards.append(card(samples[0], columns))
    return cards


def training_cards(run: Run) -> list[Card]:
    """A group is `group_size` lines in a row: two groups of one step may have the same prompt. PPO has no groups."""
    by_step = read_samples(run.folder / "train_samples.jsonl", run.last_step)
    step = max(by_step, default=0)
    samples, size = by_step.get(step, []), run.flags.get("group_size")
    if not isinstance(size, int) or size < 1:
        size = 1
    cards = []
    for start in range(0, len(samples), size)[:MAX_TRAINING_GROUPS]:
        group = samples[start : start + size]
        cards.append(card(group[0], {f"in step {step}": responses(group, MAX_GROUP_SIZE)}))
    return cards


def samples_of(group: Group) -> tuple[str, str, dict[str, list[Card]]] | None:
    """The group's label, and the folder and cards of its first run that has any."""
    for run in group.runs:
        cards = {"Held out": held_out_cards(run), "In training": training_cards(run)}
        if any(cards.values()):
            return group.label, str(run.folder), cards
    return None
