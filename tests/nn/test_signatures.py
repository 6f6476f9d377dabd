"""The public signatures are PyTorch's, and what is not supported says so."""

import inspect

import pytest

import tensorad as ta
from tensorad import nn
from tests.tools import installed_torch


def signature(function):
    """Return each parameter's name, kind and default, or None if they cannot be compared."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # written in C++
        return None
    if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
        return None
    return [(p.name, p.kind, getattr(p.default, "__name__", p.default)) for p in parameters]


def test_names_order_and_defaults_are_those_of_pytorch():
    theirs = installed_torch().nn
    pairs = [(nn.Module, theirs.Module, name) for name in vars(nn.Module) if name[0] != "_"]
    for space in ("functional", "init", "utils"):
        ours = getattr(nn, space)
        pairs += [(ours, getattr(theirs, space), name) for name in ours.__all__]
    for layer in [name for name in nn.__all__ if name[0].isupper()]:
        pairs += [(getattr(nn, layer), getattr(theirs, layer), n) for n in ("__init__", "forward")]
    compared = 0
    for ours, peer, name in pairs:
        function = getattr(peer, name, None)
        if callable(function) and (expected := signature(function)):
            assert signature(getattr(ours, name)) == expected, (ours, name)
            compared += 1
    assert compared > 150


@pytest.mark.parametrize(
    ("method", "arguments", "keyword"),
    [
        ("state_dict", (), {"keep_vars": True}),
        ("state_dict", (), {"destination": {}}),
        ("load_state_dict", ({},), {"assign": True}),
        ("to", ("cpu",), {"non_blocking": True}),
        ("to", (), {"memory_format": "channels_last"}),
        ("named_modules", (), {"memo": set()}),
        ("register_forward_hook", (print,), {"always_call": True}),
    ],
)
def test_an_unsupported_argument_of_a_module_is_refused(method, arguments, keyword):
    with pytest.raises(NotImplementedError, match=f"{method}: {next(iter(keyword))}="):
        getattr(nn.ReLU(), method)(*arguments, **keyword)


def test_an_unsupported_option_is_refused_when_it_is_set_later():
    layer = nn.Embedding(2, 2)
    layer.max_norm = 1.0
    with pytest.raises(NotImplementedError, match="max_norm="):
        layer(ta.tensor([0]))
