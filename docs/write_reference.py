"""Writes the pages in reference/ from the docstrings. `make docs` runs it."""

import inspect
import re
from pathlib import Path

import tensorad as ta
from docs.public_names import MODULES, entries, public_bases, results
from tensorad._core.registry import FUNCTIONS
from tensorad._interop.keywords import Ufunc

FOLDER = Path(__file__).parent / "reference"
DISPATCHED = {inspect.unwrap(function) for function in FUNCTIONS.values()}

# The names in `ta` itself go on pages by where they are defined.
TOPICS = {
    "transforms": ("tensorad._autodiff", "tensorad._toolbox", "tensorad.nn"),
    "compiler": ("tensorad._compiler",),
    "core": ("tensorad._core", "tensorad._backend", "tensorad._files"),
}
ERRORS = {"ta.CompileWarning": "tensorad._compiler", "ta.DeviceError": "tensorad._backend"}
PAGES = {
    "core": "`Tensor`, devices, threads and files",
    "functions": "array functions, dtypes and constants in `ta`",
    "transforms": "derivative transforms and custom rules",
    "compiler": "`compile`, `record` and `profile`",
    "results": "objects that functions return, whose classes have no public name",
}
INDEX = """\
# Reference

Every public name, with `ta` for `tensorad`. Anything that is not here is private. `make docs`
writes these pages from the docstrings, whose examples `help` shows.

| Page | Holds |
|---|---|
{rows}

- Array functions follow NumPy and the array API standard (2024.12), and `ta.special` follows SciPy.
  Each differentiates wherever its result is floating, runs on both devices and compiles. A † means
  that NumPy's or SciPy's own function of that name takes tensors too. Those for which NumPy has
  `out=` take it as well. [limits.md](../limits.md) says where they differ.
- `tensorad.numpy` has NumPy's own names, with [tensors for arrays](../tensors.md).
- `ta.nn` and `ta.optim` have PyTorch's arguments. One that is not supported raises
  `NotImplementedError`.
"""
UFUNCS = """\
## Elementwise

Each is like the NumPy ufunc of its name, with its broadcasting and dtypes, the keywords `out`,
`where`, `dtype` and `casting`, and [its methods](results.md#ufunc). NumPy's own take tensors too.
"""


def markdown(docstring):
    """Return a NumPy-style docstring without its examples."""
    lead, *sections = re.split(r"(?m)^(\w[\w ]*)\n-{3,}\n", docstring)
    parts = [lead.strip()]
    for title, body in zip(sections[::2], sections[1::2]):
        if title in ("Parameters", "Attributes", "Returns", "Raises"):
            lines = []
            for head, text in re.findall(r"(?m)^(\S.*)\n?((?: +.*\n?)*)", body):
                name, _, kind = head.partition(" : ")
                label = f"{title} {head}" if title[0] == "R" else f"`{name}`"
                text = " ".join(text.split())
                lines.append(f"- {label}{kind and f' ({kind})'}{text and f': {text}'}")
            parts.append("\n".join(lines))
        elif title != "Examples":
            parts.append(body.strip())
    return "\n\n".join(parts)


def own_doc(value):
    """Return a docstring, unless it is one that Python has made up."""
    if not (callable(value) or isinstance(value, property)):
        return ""
    text = inspect.cleandoc(value.__doc__ or "")
    return "" if text.startswith(f"{getattr(value, '__name__', None)}(") else markdown(text)


def section(entry, aliases):
    value, title = entry.value, entry.name.rpartition(".")[2] if entry.form else entry.name
    parts = [f"## {title.removeprefix('ta.')}"]
    if entry.form:
        mark = " †" * (inspect.unwrap(value) in DISPATCHED)
        parts.append(f"`{entry.name}{entry.form}`{mark}")
    if aliases:
        parts[-1] += ", also " + ", ".join(f"`{alias}`" for alias in aliases)
    if isinstance(value, type) and (bases := public_bases(value)):
        parts.append(f"A subclass of {' and '.join(f'`{base.__name__}`' for base in bases)}.")
    parts.append(own_doc(value))
    members = []
    for member in entry.members:
        if member.name == "extra_repr" and value is not ta.nn.Module:
            continue
        text = own_doc(member.value).replace("\n\n", "\n").replace("\n", "\n  ")
        if text or f"`{member.name}`" not in parts[-1]:
            members.append(f"- `.{member.name}{member.form}`{text and f': {text}'}")
    return "\n\n".join(filter(None, [*parts, "\n".join(members)])) + "\n"


def is_constant(value):
    return not callable(value) or (isinstance(value, type) and value.__module__ == "numpy")


def page(title, found):
    alike = {}
    for entry in found:
        is_function = callable(entry.value) and not isinstance(entry.value, type)
        key = inspect.unwrap(entry.value) if is_function else entry.name
        alike.setdefault(key, []).append(entry)
    parts, constants, ufuncs = [], [], []
    for first, *rest in alike.values():
        if is_constant(first.value):
            constants.append(f"`{first.name}`")
        elif isinstance(first.value, Ufunc):
            operands = first.form.partition(", /")[0]
            ufuncs.append(" or ".join(f"`{each.name}{operands})`" for each in (first, *rest)))
        else:
            parts.append(section(first, [each.name for each in rest]))
    if ufuncs:
        parts.insert(0, UFUNCS + "\n" + ",\n".join(ufuncs) + ".\n")
    if constants:
        parts.insert(0, "## Constants and dtypes\n\n" + ",\n".join(constants) + ".\n")
    return "\n".join([f"# {title}\n\nPart of the [reference](README.md).\n", *parts])


def topic_of(entry):
    value = entry.value
    if isinstance(value, type) and not is_constant(value):  # its `__module__` may be "tensorad"
        value = next(filter(inspect.isfunction, vars(value).values()), value)
    home = ERRORS.get(entry.name) or getattr(value, "__module__", "")
    return next((name for name, homes in TOPICS.items() if home.startswith(homes)), "functions")


def pages():
    """Return the text of each page, by its file's name."""
    found = {name: [e for e in entries("") if topic_of(e) == name] for name in PAGES}
    found["results"] = results()
    texts = {name: page(about[0].upper() + about[1:], found[name]) for name, about in PAGES.items()}
    texts |= {module: page(f"ta.{module}", entries(module)) for module in MODULES[1:]}
    rows = [f"| [{name}]({name}.md) | {PAGES.get(name, f'`ta.{name}`')} |" for name in texts]
    texts["README"] = INDEX.format(rows="\n".join(rows))
    return {f"{name}.md": text for name, text in texts.items()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, text in pages().items():
        (FOLDER / name).write_text(text, encoding="utf-8")
