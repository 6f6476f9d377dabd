"""`examples/char_model.py`."""

import io
import re
import sys
import unicodedata
from functools import partial
from pathlib import Path

import pytest

import tensorad as ta

LINE = "añ бв 文🙂\x1b\n"
SHOWN = LINE.replace("\x1b", r"\x1b")


@pytest.fixture
def chars(run):
    Path("text").write_text(LINE * 30, encoding="utf-8-sig", newline="\r\n")
    return partial(run, "char_model", "--quick")


def held_out_loss(printed):
    return float(re.search(r"held-out loss: ([\d.]+)", printed)[1])


@pytest.mark.parametrize("model", ["lstm", "gpt"])
def test_it_learns_a_text_by_heart_with_few_recordings(model, chars, monkeypatch):
    compiled, compile = [], ta.compile
    monkeypatch.setattr(ta, "compile", lambda f: compiled.append(compile(f)) or compiled[-1])
    printed = chars("text", "--model", model, "--prompt=añ", "--temperature=0", "--length=28")
    assert printed.out.startswith(SHOWN * 3 + "\n")
    assert held_out_loss(printed.out) < 0.3
    assert "60/60" in printed.err
    assert [(f.stats.recordings, f.stats.replays) for f in compiled] == [(1, 59), (1, 27)]


def test_the_default_text(chars):
    printed = chars("--prompt=The ").out
    assert printed.startswith("The ")
    assert held_out_loss(printed) < 3.2  # a guess among its hundred characters costs 4.6


def test_a_console_that_has_only_ascii(chars, monkeypatch):
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "ascii"))
    chars("text", "--steps=2", "--prompt=文", "--length=0")
    console.seek(0)
    assert console.read().startswith("\\u6587\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_each_spelling_of_a_text_reads_alike(encoding, newline, example):
    module, text = example("char_model"), unicodedata.normalize("NFD", LINE * 2)
    for mark, named in (("\ufeff", "cp1252"), ("", encoding)):
        Path("text").write_text(mark + text, encoding=encoding, newline=newline)
        assert module.normalized(module.read_text(Path("text"), named)) == LINE * 2


@pytest.mark.parametrize(
    ("contents", "options", "complaint"),
    [
        (b"", [], "text has 0 characters, but at least 90"),
        (b"a" * 89, [], "text has 89 characters"),
        ("café ".encode("cp1252") * 99, [], "text is not utf-8 at byte 3; try --encoding"),
        ("cafe ".encode("utf-16-le") * 99, [], "text has NUL characters"),
        ("cafe ".encode("utf-16")[:-1], [], "text is not utf-16 at byte"),
        (b"ab" * 99, ["--encoding=runes"], "unknown encoding: runes"),
        (b"ab" * 99, ["--prompt=abz!"], "that the text lacks: ['!', 'z']"),
        (b"ab" * 99, ["--temperature=nan"], "at least 0"),
        (b"ab" * 99, ["--steps=0"], "at least 1"),
        (b"ab" * 99, ["--device=gpu"], "no device called 'gpu'"),
        (None, [], "No such file or directory: 'text'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(contents, options, complaint, chars):
    Path("text").unlink() if contents is None else Path("text").write_bytes(contents)
    assert complaint in chars("text", *options, status=2).err
