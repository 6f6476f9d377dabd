"""Questions about CUDA. The first one imports CuPy."""
