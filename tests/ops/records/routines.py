"""Records of NumPy's routines."""

RECORDS = []
