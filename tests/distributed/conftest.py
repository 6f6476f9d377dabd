"""Keeps pytest, which looks for doctests in every module, from importing what only ranks run."""

# They start MPI, and `on_cuda` puts the stand-in in CuPy's place for the rest of the process.
collect_ignore_glob = ["on_*.py"]
