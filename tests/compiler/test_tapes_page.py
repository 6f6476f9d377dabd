"""The listings, C and tables in docs/tapes.md are what its code prints."""

import runpy
from pathlib import Path

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "docs/refresh_outputs.py"))


def test_the_page_shows_what_its_code_prints(c_compiler):
    page = SCRIPT["PAGE"].read_text(encoding="utf-8")
    assert SCRIPT["refreshed"](page) == page, "run `python docs/refresh_outputs.py`"


def test_stale_output_is_replaced():
    page = "```python\nprint(6 * 7)\n```\n\n```text\n{}\n```\n"
    assert SCRIPT["refreshed"](page.format(41)) == page.format(42)
