"""The options shared by all public functions that fit models."""

from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from heldout.data.block import EXPOSURE, GROUP, WEIGHT
from heldout.errors import InputError
from heldout.io.options import ReadOptions
from heldout.typing import LossLike


@dataclass(frozen=True, eq=False)
class DataOptions:
    """The validated options. `compare` documents them."""

    family: str | None = None
    loss: LossLike | None = None
    weights: Any = None
    exposure: Any = None
    groups: Any = None
    positive: Any = None
    threshold: float | str | None = None
    missing: str = "drop"
    level: float = 0.95
    seed: int = 0
    executor: Any = None
    read: ReadOptions = field(default_factory=ReadOptions)
    keeps_original_columns: bool = False  # whether to fill `Block.original`

    def __post_init__(self) -> None:
        for name, example in (("level", "0.95"), ("threshold", "0.5, or be 'tune'")):
            if name == "threshold" and (self.threshold is None or self.tunes_threshold):
                continue
            if not isinstance(value := getattr(self, name), Real) or not 0 < value < 1:  # type: ignore[operator]
                raise InputError(f"{name} must lie between 0 and 1, as in {example}, not {value!r}.")
        if not isinstance(self.seed, Integral) or not 0 <= self.seed < 2**32:
            raise InputError(f"seed must be an integer from 0 to 4294967295, not {self.seed!r}.")
        if self.executor is not None and not hasattr(self.executor, "submit"):
            raise InputError(
                f"executor must be a concurrent.futures.Executor or a Dask Client, not {self.executor!r}."
            )
        if self.missing not in ("drop", "keep", "impute"):
            raise InputError(f"missing must be drop, keep or impute, not {self.missing!r}.")

    @property
    def tunes_threshold(self) -> bool:
        return isinstance(self.threshold, str) and self.threshold == "tune"

    def check_plain_procedure(self, function_name: str) -> None:
        """Refuse the options that learn a step around the model, which `function_name` does not support."""
        if self.tunes_threshold or self.missing == "impute":
            option = "threshold='tune'" if self.tunes_threshold else "missing='impute'"
            raise InputError(f"{function_name} does not support {option}. Omit it, or use compare.")

    def get_roles(self) -> dict[str, Any]:
        roles = {WEIGHT: self.weights, EXPOSURE: self.exposure, GROUP: self.groups}
        return {key: value for key, value in roles.items() if value is not None}
