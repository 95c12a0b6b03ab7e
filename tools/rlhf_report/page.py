"""The page: one HTML file, with its figure inside and no scripts."""

import base64
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import jinja2

from rlhf_report import differences
from rlhf_report.groups import Group, by_script
from rlhf_report.runs import printable
from rlhf_report.samples import samples_of
from rlhf_report.table import KEY, Section

NAVIGATION = b'<h1>Report</h1>\n<a href="#results">Results</a> <a href="#curves">Curves</a>'


def is_ours(path: Path) -> bool:
    """Whether a file is a page that this command wrote, in any release."""
    content = path.read_bytes() if path.is_file() else b""
    return content.startswith(b"<!doctype html>") and NAVIGATION in content


def render(groups: Sequence[Group], table: dict[str, list[Section]], png: bytes) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = resources.files("rlhf_report").joinpath("page.html").read_text(encoding="utf-8")
    page = environment.from_string(template).render(
        groups=groups,
        scripts=by_script(groups),
        table=table,
        key=KEY,
        figure=base64.b64encode(png).decode(),
        differences=differences,
        samples=[samples for group in groups if (samples := samples_of(group))],
    )
    return printable(page)
