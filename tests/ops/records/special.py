"""Records of special functions, complex numbers and Fourier transforms."""

RECORDS = []
