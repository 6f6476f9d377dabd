"""Fused ops: fast paths over composite forms.

The composite is the definition. The native executor compiles it, it gives the higher derivatives,
and it is the oracle for the two fast paths: a few NumPy calls, and a hand-written CUDA kernel.
"""
