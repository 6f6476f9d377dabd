"""The operations, one module a family, and the NumPy functions composed from them."""
