"""Runs the Python blocks of each page, in order, as one program."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if BLOCK.search(page.read_text(encoding="utf-8"))
]


def program_of(text):
    """The blocks, with blank lines for the prose, so that line numbers are the page's."""
    parts = BLOCK.split(text)
    parts[::2] = ["\n" * (prose.count("\n") + 1) for prose in parts[::2]]
    return "".join(parts)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = tmp_path / f"{page.stem}_page.py"
    program.write_text(program_of(page.read_text(encoding="utf-8")), encoding="utf-8")
    runpy.run_path(str(program), run_name="__main__")
