"""Tools built on the transforms and the compiler: sparse derivatives, checks, SciPy glue."""
