"""Numerical kernels on NumPy arrays, independent of tables and models."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
