"""The table, laid out for a terminal."""

import textwrap
from collections.abc import Sequence

from rlhf_report.groups import Group
from rlhf_report.runs import one_line
from rlhf_report.table import KEY, Section, sections

WIDTH = 100


def aligned(rows: list[list[str]]) -> list[str]:
    rows = [[one_line(text) for text in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def as_text(table: dict[str, list[Section]]) -> str:
    lines = []
    for script, own in table.items():
        lines.append(f"== {script} ==")
        for section in own:
            lines.append(one_line(section.group.label + (f" ({section.about})" if section.about else "")))
            lines += aligned(section.rows)
            for paragraph in [*section.verdict[:1], " ".join(section.verdict[1:]), *section.notes]:
                wrapped = textwrap.wrap(one_line(paragraph), WIDTH, break_long_words=False, break_on_hyphens=False)
                lines += [f"  {line}" for line in wrapped]
            lines.append("")
    return "\n".join([*lines, KEY])


def table_text(groups: Sequence[Group]) -> str:
    """What `rlhf-report` prints."""
    return as_text(sections(groups))
