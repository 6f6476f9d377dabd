"""The manual: its links lead somewhere, its Python runs, and its commands exist."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest

from tensorad import distributed
from tests.distributed.launch import finished

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES = [*MANUAL, ROOT / "CONTRIBUTING.md"]


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def links(page):
    """Give each local link as the file that it names and its anchor."""
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def commands(page):
    """Give the words of each shell command, which the pages set off by four spaces."""
    for block in re.findall(r"\n\n((?:    \S.*\n)+)", prose(page)):
        for command in re.split(r"\n|&&", block):
            if words := shlex.split(command, comments=True):
                yield words


@each(PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), (target.name, anchor)


def test_every_page_can_be_reached_from_the_readme():
    reached, waiting = set(), [ROOT / "README.md"]
    while waiting:
        reached.add(page := waiting.pop())
        waiting += {target for target, _ in links(page) if target.suffix == ".md"} - reached
    assert reached == set(PAGES)


@each(MANUAL)
def test_python_runs_and_prints_what_it_says(page, capsys, monkeypatch):
    text = page.read_text(encoding="utf-8")
    assert set(re.findall(r"(?m)^```(\w+)", text)) <= {"python", "text", "c"}  # the two are output
    if "distributed.init(" in "".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)):
        monkeypatch.setattr(distributed, "init", lambda: None)  # the next test has real ranks
    names = {}
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, names)
        printed = capsys.readouterr().out
        for promised in re.findall(r"# prints (.*)", code):
            assert promised in printed


def test_the_parallel_program_runs_on_two_ranks():
    text = (ROOT / "docs/distributed.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert finished("-c", code) == (0, "True\n")


@each(PAGES)
def test_commands_name_real_programs_flags_targets_and_extras(page):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    for extras in re.findall(r'"\.\[([\w,]+)\]"', prose(page)):
        assert set(extras.split(",")) <= set(project["optional-dependencies"])
    for words in commands(page):
        if words[0] == "make":
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text(encoding="utf-8"), words
        for word in words:
            if "/" in word and word.endswith(".py"):
                source = (ROOT / word).read_text(encoding="utf-8")
                for flag in re.findall(r"--[\w-]+", " ".join(words[words.index(word) :])):
                    assert f'"{flag}"' in source, words
