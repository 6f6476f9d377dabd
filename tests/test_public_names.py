"""The public names, their signatures and the examples' flags are those in `public_names.txt`.

A released line never goes, and changes only by gaining optional arguments. After adding to the API,
run `python -m tests.test_public_names`, and read the file's diff.
"""

import pkgutil
import re
from pathlib import Path

import tensorad as ta
from docs import write_reference
from docs.public_names import MODULES, entries, public_bases, results

ROOT = Path(__file__).parents[1]
PINNED = Path(__file__).with_name("public_names.txt")


def lines():
    for entry in [*[each for module in MODULES for each in entries(module)], *results()]:
        bases = public_bases(entry.value) if isinstance(entry.value, type) else []
        yield entry.name + entry.form + "".join(f" < {base.__name__}" for base in bases)
        yield from (f"{entry.name}.{member.name}{member.form}" for member in entry.members)
    protocols = [n for n, member in vars(ta.Tensor).items() if n[:2] == "__" and callable(member)]
    yield from (f"ta.Tensor.{name}" for name in sorted(protocols))
    sources = {p.name: p.read_text(encoding="utf-8") for p in sorted(ROOT.glob("examples/*.py"))}
    for name, source in sources.items():
        if '"__main__"' in source:
            source += sources["command_line.py"] * ("import command_line" in source)
            source = source.replace('"--seed"', "") if "seeded=False" in source else source
            yield from (
                f"{name} {flag}" for flag in sorted(re.findall(r'\(\s*"(--[\w-]+)"', source))
            )


def test_nothing_public_has_changed():
    now, pinned = set(lines()), set(PINNED.read_text(encoding="utf-8").splitlines())
    assert not pinned - now, "programs that use these would break"
    assert not now - pinned, "these would be public for good; see this file's docstring"


def test_every_public_module_is_listed():
    found = {module.name for module in pkgutil.walk_packages(ta.__path__, "tensorad.")}
    public = {name.removeprefix("tensorad.") for name in found if "._" not in name}
    assert public == {*MODULES[1:], "numpy"}  # whose names are NumPy's


def test_the_reference_is_up_to_date_and_has_every_name():
    written = {p.name: p.read_text(encoding="utf-8") for p in write_reference.FOLDER.iterdir()}
    assert written == write_reference.pages(), "run `make docs`"
    named = set(re.findall(r"(?:`ta\.|## )([\w.]+)", "".join(written.values())))
    for module in MODULES:
        assert {entry.name.removeprefix("ta.") for entry in entries(module)} <= named


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in lines()), encoding="utf-8")
