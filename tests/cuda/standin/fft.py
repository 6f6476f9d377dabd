"""`cupy.fft`. It has no `out`, and takes device arrays only."""

import numpy as np

from tests.cuda.standin.arrays import array_on_host, deliver

__all__ = ["fft", "ifft", "irfft", "rfft"]


def fft(a, n=None, axis=-1, norm=None):
    return deliver(np.fft.fft(array_on_host(a), n, axis, norm))


def ifft(a, n=None, axis=-1, norm=None):
    return deliver(np.fft.ifft(array_on_host(a), n, axis, norm))


def rfft(a, n=None, axis=-1, norm=None):
    return deliver(np.fft.rfft(array_on_host(a), n, axis, norm))


def irfft(a, n=None, axis=-1, norm=None):
    """cuFFT leaves the result open unless the terms that are their own mirror images are real."""
    host = array_on_host(a)
    result = np.fft.irfft(host, n, axis, norm)
    ends = [k for k in range(host.shape[axis]) if 2 * k in (0, result.shape[axis])]
    return deliver(result * np.nan if np.take(host, ends, axis).imag.any() else result)
