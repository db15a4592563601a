"""From what the user gave to a model that can be settled: its formulas, its kind and its response transform."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from heldout.data.dataset import Dataset
from heldout.formula.terms import Formula, FormulaCandidate
from heldout.models.base import Model
from heldout.models.kinds.linear import Linear
from heldout.models.parse_model import get_model_class
from heldout.models.wrappers.capped_response import CappedResponse
from heldout.models.wrappers.imputation import ImputedModel
from heldout.models.wrappers.log_response import LogResponse
from heldout.models.wrappers.tuned_threshold import TunedThreshold

ROLE_PREFIX = "#role "  # of the key in a block

Expansion: TypeAlias = list[tuple[Formula, list[FormulaCandidate]]]


class FormulaContext(NamedTuple):
    """What a `RoleModel` may use to build its formulas."""

    parse: Callable[[str], Expansion]  # gives one formula for each candidate
    resolve_name: Callable[[str], str]
    get_response: Callable[[], str | None]  # as the other models or the data name it
    exposure: object  # a column name, an array or None


@dataclass(frozen=True)
class RoleModel(Model):
    """A model that gives columns a role, so that `.` leaves them out of every model, and builds its own formulas.

    Its `formula` is only a description. The fields that stand for it have the metadata `is_formula`.
    """

    formula: str | None = field(default=None, init=False, repr=False)

    @abstractmethod
    def get_role_columns(self) -> list[str]:
        """Return the column names. A training block holds each column under `ROLE_PREFIX` and its name."""

    @abstractmethod
    def expand_formulas(self, context: FormulaContext) -> Expansion:
        """Return the formulas, each with its one candidate."""

    @property
    def needs_response(self) -> bool:
        """Whether it takes its response from the other models."""
        return False


def make_default_model(formula: str, dataset: Dataset) -> Model:
    """Return the model for a bare formula: linear for a Gaussian or log response, otherwise a GLM."""
    is_gaussian = dataset.schema.family.name == "gaussian" or dataset.formula.log_response
    return Linear(formula) if is_gaussian else get_model_class("glm")(formula)


def wrap_response_transform(model: Model, dataset: Dataset) -> Model:
    """Return `model` inside the transform that the formula of `dataset` applies to its response, if any."""
    if dataset.formula.log_response:
        return LogResponse(model.formula, inner=model)
    return model if dataset.formula.limit is None else CappedResponse(model.formula, inner=model)


def wrap_procedure(model: Model, dataset: Dataset) -> Model:
    """Return `model` inside every step that is learnt with it: response transform, imputation and threshold."""
    model = wrap_response_transform(model, dataset)
    if dataset.schema.imputed_keys & dataset.formula.inputs.keys():
        model = ImputedModel(model.formula, inner=model)
    return TunedThreshold(model.formula, inner=model) if dataset.schema.tunes_threshold else model
