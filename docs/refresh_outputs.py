"""Brings the output that tapes.md shows up to date: `python docs/refresh_outputs.py`.

A `text` or `c` block that directly follows a Python block holds what that block prints.
"""

import io
import re
from contextlib import redirect_stdout
from pathlib import Path

PAGE = Path(__file__).with_name("tapes.md")
BLOCKS = re.compile(
    r"```python\n(?P<code>.*?)```\n(?:\n```(?:text|c)\n(?P<output>.*?)```)?", re.DOTALL
)


def without_times(output):
    """Return what is the same in every run: of a profile, neither its times nor its order."""
    if "ms running" not in output:
        return output
    return sorted(re.sub(r"\d+\.\d+%?", "", line).split() for line in output.splitlines())


def refreshed(page):
    """Return the text of a page, with what its code prints now."""
    names = {}

    def refresh(block):
        with redirect_stdout(io.StringIO()) as stream:
            exec(block["code"], names)
        printed = stream.getvalue().rstrip() + "\n"
        if block["output"] is None or without_times(block["output"]) == without_times(printed):
            return block[0]
        return f"{page[block.start() : block.start('output')]}{printed}```"

    return BLOCKS.sub(refresh, page)


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
