"""Where tensors meet other code: NumPy's keywords and dispatch, the array API standard, DLPack."""
