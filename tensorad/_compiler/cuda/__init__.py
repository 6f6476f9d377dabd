"""The CUDA executor: generated kernels, cuBLAS and hand-written kernels, replayed as a graph."""
