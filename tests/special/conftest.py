"""The fixture that these tests share with the compiler's."""

from tests.compiler.conftest import c_compiler

__all__ = ["c_compiler"]
