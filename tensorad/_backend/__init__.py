"""Devices, the NumPy and CuPy array layers behind one protocol, and the buffer pools."""
