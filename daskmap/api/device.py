"""The device of the array API. A plan decides where tiles lie, so every Tensor has the same one."""

DEVICE = "auto"
"""What `Tensor.device` gives. It stands for wherever the program will run."""

_ACCEPTED = (None, DEVICE, "cpu")
"""Code written for NumPy passes "cpu", which is NumPy's only device."""


def check_device(device: object) -> None:
    """Raise unless a `device=` argument leaves the choice to daskmap."""
    if device not in _ACCEPTED:
        raise ValueError(
            f"device must be None or {DEVICE!r}, not {device!r}. The client that runs a program decides its devices."
        )
