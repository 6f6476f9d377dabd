"""A tree with everything that a file can hold, and an exact comparison of trees."""

import numpy as np

import tensorad as ta


def everything():
    """Return what `version1.safetensors` holds. Add nothing: that file never changes."""
    return {
        "dtypes": {
            "bool": ta.tensor([True, False]),
            "int8": ta.tensor([-128, 127], "i1"),
            "int16": ta.tensor([-32768, 1], "i2"),
            "int32": ta.tensor([-2147483648, 2], "i4"),
            "int64": ta.tensor([-9223372036854775808, 3], "i8"),
            "uint8": ta.tensor([255, 4], "u1"),
            "uint16": ta.tensor([65535, 5], "u2"),
            "uint32": ta.tensor([4294967295, 6], "u4"),
            "uint64": ta.tensor([18446744073709551615, 7], "u8"),
            "float16": ta.tensor([65504.0, -0.0], "f2"),
            "float32": ta.tensor([[0.1, np.inf, 3.0], [1e-45, np.nan, -6.0]], "f4"),
            "float64": ta.tensor([0.1, 5e-324], "f8"),
            "complex64": ta.tensor([1.5 - 2j], "c8"),
            "complex128": ta.tensor([[0.1 + 0.2j, -3j]], "c16"),
        },
        "shapes": [ta.tensor(2.5), ta.tensor(1 + 2j), ta.zeros((0, 3)), ta.zeros((2, 0), "c16")],
        "numpy": (np.array([[1, 2]], "i2"), np.array(3j), np.float32(0.5), np.complex128(1j)),
        "plain": [None, True, False, 0, -31, 2**100, "", "naïve 文字 🙂\n", b"", b"\x00\xff"],
        "floats": [0.1, 1.0, -0.0, 1e300, np.inf, -np.inf, np.nan, complex(-0.0, np.inf)],
        "empty": [{}, [], ()],
        "keys": {"z": 0, 7: 1, "7": 2, None: 3, 2.5: 4, (1, "a"): 5, b"k": 6, True: 7, "": 8},
        "a.b": ta.tensor(1),
        "a": {"b": ta.tensor(2)},
        "__metadata__": ta.tensor(3),
        "ключ": ["tensor", "a.b"],
    }


def assert_same(actual, expected):
    """Compare types, order and bits."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    elif isinstance(expected, ta.Tensor):
        assert actual.device == expected.device
        assert_same(actual.numpy(), expected.numpy())
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert actual.tobytes() == expected.tobytes()
    else:
        assert repr(actual) == repr(expected)
