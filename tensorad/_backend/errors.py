"""The errors of the device layer."""


class DeviceError(RuntimeError):
    """A device cannot be used, or one operation met tensors on different devices."""

    __module__ = "tensorad"


class UnknownDeviceError(DeviceError, ValueError):
    """A name that is no device. It is a ValueError too, which is what NumPy raises."""
