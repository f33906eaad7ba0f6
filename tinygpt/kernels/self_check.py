"""Kernels are compiled for the user's CPU, so their results are compared with torch's on it before they are used."""

from torch import Tensor


class KernelMismatchError(ArithmeticError):
    """A kernel's result differs from torch's. The caller falls back to torch."""


def check_result(name: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """Raise unless `norm(actual - expected) <= tolerance * norm(expected)`."""
    error_norm = (actual - expected).norm()
    expected_norm = expected.norm()
    if not error_norm <= tolerance * expected_norm:  # NaN fails too
        raise KernelMismatchError(
            f"the kernels differ from torch: relative error {error_norm / expected_norm:.2g} in {name} "
            f"exceeds the tolerance {tolerance:g}"
        )
