"""A pure premium as the product of a claim-count model and a cost-per-claim model."""

from dataclasses import dataclass, field, replace
from itertools import product
from typing import Self, TypeVar

from heldout.data.dataset import Dataset
from heldout.errors import InputError
from heldout.families import Family
from heldout.formula.expressions import find_column_names
from heldout.formula.parser import Call, parse_expression
from heldout.formula.terms import Formula, FormulaCandidate, check_candidate_count
from heldout.messages import format_list
from heldout.models.base import CrossFit, Fit, Model, ModelTags, Setting, check_model_tags
from heldout.models.parse_model import parse_model
from heldout.models.penalized import PenalizedModel
from heldout.models.refit import cross_validate
from heldout.models.resolve import (
    ROLE_PREFIX,
    Expansion,
    FormulaContext,
    RoleModel,
    make_default_model,
    wrap_response_transform,
)
from heldout.models.two_part.datasets import ClaimCounts, TwoPartFormula
from heldout.models.two_part.fit import PART_NAMES, FrequencySeverityFit, multiply_cross_fits
from heldout.models.two_part.severity import SeverityModel
from heldout.splits import FoldAssignment

Value = TypeVar("Value")
_DEFAULT_PATH_STEP = 4  # every pair from two full default paths would exceed the limit on candidates


@dataclass(frozen=True)
class FrequencySeverity(RoleModel):
    """The expected cost as a claim frequency times a cost per claim, scored by the comparison's loss.

    Parameters
    ----------
    frequency : str or Model
        The model of the claim count, with the comparison's exposure. A formula gives a Poisson GLM. The
        count's column has a role, so ``.`` leaves it out of every model.
    severity : str or Model
        The model of the total cost. It is fitted to the cost per claim in the rows with claims, weighted by
        the count. A formula gives a Gamma GLM with a log link, or a lognormal model for ``log(cost)``.

    Examples
    --------
    >>> import heldout as ho
    >>> table = {"claims": [0, 1, 2, 1], "cost": [0, 100, 400, 300]}
    >>> model = ho.FrequencySeverity("claims ~ 1", "cost ~ 1")
    >>> best = ho.compare(model, table, family="tweedie:1.5", cv="loo").best
    >>> round(float(best.predict(table)[0]), 3)  # 1 claim per row, times 200 per claim
    200.0
    """

    frequency: str | Model = field(metadata={"is_formula": True})
    severity: str | Model = field(metadata={"is_formula": True})

    def __post_init__(self) -> None:
        for name in PART_NAMES:
            part = getattr(self, name)
            part = parse_model(part)[1] if isinstance(part, str) else part
            if not isinstance(part, str | Model) or isinstance(part, RoleModel) or not _get_text(part):
                raise InputError(f"{name} must be a formula, or a model to fit that has one, not {part!r}.")
            object.__setattr__(self, name, part)
        object.__setattr__(self, "formula", "; ".join(map(_get_text, self._parts)))

    @property
    def _parts(self) -> tuple[str | Model, str | Model]:
        return self.frequency, self.severity

    @property
    def tags(self) -> ModelTags:
        first, second = (
            ModelTags(smooth=True) if isinstance(part, str) else part.tags for part in self._parts
        )
        return ModelTags(
            accepts_missing=first.accepts_missing and second.accepts_missing,
            accepts_streaming=first.accepts_streaming and second.accepts_streaming,
            needs_original_columns=first.needs_original_columns or second.needs_original_columns,
            smooth=first.smooth and second.smooth,
            expensive=first.expensive or second.expensive,
        )

    def get_name(self) -> str:
        return "frequency-severity"

    def fitted_family(self, dataset: Dataset) -> Family:
        return dataset.schema.family.with_link("log")  # the parts' offsets multiply

    def get_role_columns(self) -> list[str]:
        return [name for part in self._parts for name in _find_response_columns(_get_text(part))]

    def expand_formulas(self, context: FormulaContext) -> Expansion:
        keys = {context.resolve_name(name): ROLE_PREFIX + name for name in self.get_role_columns()}
        expansions = [context.parse(_get_text(part)) for part in self._parts]
        check_candidate_count(len(expansions[0]) * len(expansions[1]), str(self.formula))
        prefixes = ["" if isinstance(part, str) else f"{part.get_name()}: " for part in self._parts]
        expansion: Expansion = []
        for (frequency, (first,)), (severity, (second,)) in product(*expansions):
            text = f"{prefixes[0]}{first.text}; {prefixes[1]}{second.text}"
            candidate = FormulaCandidate(text, _prefix_values(first.values, second.values))
            expansion.append((_join_formulas(frequency, severity, keys), [candidate]))
        return expansion

    def settle(self, dataset: Dataset) -> Self:
        formula = _get_formula(dataset)
        formula.check_claims(dataset, allows_zero_cost=_allows_zero(self.severity, formula.severity))
        step = _DEFAULT_PATH_STEP if all(map(_has_default_path, self._parts)) else 1
        frequency = _settle_part("frequency", self.frequency, formula.build_frequency_dataset(dataset), step)
        severity = _settle_part("severity", self.severity, formula.build_severity_dataset(dataset), step)
        return replace(self, frequency=frequency, severity=severity)

    def get_part_models(self, dataset: Dataset) -> tuple[Model, SeverityModel]:
        """Return the settled parts. The first takes the frequency dataset, and the second `dataset` itself."""
        assert isinstance(self.frequency, Model) and isinstance(self.severity, Model)
        return self.frequency, SeverityModel(inner=self.severity, two_part_formula=_get_formula(dataset))

    def _get_part_settings(self, dataset: Dataset) -> tuple[list[Setting], list[Setting]]:
        frequency, severity = self.get_part_models(dataset)
        return frequency.settings(dataset.with_formula(_get_formula(dataset).frequency)), severity.settings(
            dataset
        )

    def _get_shape(self, dataset: Dataset) -> tuple[int, int]:
        first, second = self._get_part_settings(dataset)
        return len(first), len(second)

    def settings(self, dataset: Dataset) -> list[Setting]:
        return [
            Setting(_prefix_values(first.values, second.values), first.flexibility + second.flexibility)
            for first, second in product(*self._get_part_settings(dataset))
        ]

    def fit(self, dataset: Dataset) -> Fit:
        frequency, severity = self.get_part_models(dataset)
        frequency_fit = frequency.fit(_get_formula(dataset).build_frequency_dataset(dataset))
        return FrequencySeverityFit(frequency_fit, severity.fit(dataset), self._get_shape(dataset))

    def shortcut(self, dataset: Dataset, folds: FoldAssignment) -> CrossFit:
        (frequency, severity), formula = self.get_part_models(dataset), _get_formula(dataset)
        if folds.out_of_bag and (frequency.tags.bagged or severity.tags.bagged):
            raise InputError(
                "A frequency-severity model has no out-of-bag error, since its parts are trained on different "
                "rows. Use cv 10."
            )
        return multiply_cross_fits(
            cross_validate(frequency, formula.build_frequency_dataset(dataset), folds),
            cross_validate(severity, dataset, folds),
            self._get_shape(dataset),
            formula.counts,
        )


def _get_text(part: str | Model) -> str:
    return part if isinstance(part, str) else part.formula or ""


def _get_formula(dataset: Dataset) -> TwoPartFormula:
    assert isinstance(dataset.formula, TwoPartFormula)
    return dataset.formula


def _find_response_columns(text: str) -> list[str]:
    match parse_expression(text):
        case Call("~", (left, _)):
            return find_column_names(left)
    raise InputError(f"{text!r} is not a formula. Give one for each part, as in claims ~ age; cost ~ power.")


def _prefix_values(*part_values: tuple[tuple[str, Value], ...]) -> tuple[tuple[str, Value], ...]:
    return tuple(
        (f"{part_name} {name}", value)
        for part_name, values in zip(PART_NAMES, part_values, strict=True)
        for name, value in values
    )


def _join_formulas(frequency: Formula, severity: Formula, role_keys: dict[str, str]) -> TwoPartFormula:
    """Return the formula of the product. `role_keys` maps the columns of both responses to their keys."""
    count, cost = frequency.response, severity.response
    if frequency.log_response or count == cost:
        raise InputError(
            "A frequency-severity model takes the claim count, without log, and then the total cost, as in "
            "claims ~ age; cost ~ power."
        )
    formula = TwoPartFormula(
        cost,
        False,
        True,
        tuple(dict.fromkeys(frequency.terms + severity.terms)),
        frequency.offsets + severity.offsets,
        frequency=frequency,
        severity=severity,
        counts=ClaimCounts(count.expression, tuple((name, role_keys[name]) for name in count.names)),
    )
    predictor_names = {name for source in formula.inputs.values() for name in source.names}
    if outcome_names := sorted(predictor_names & role_keys.keys()):
        raise InputError(
            f"Neither part can use {format_list(outcome_names)} as a predictor or offset, since a new policy's "
            "claims are unknown. Remove it: the severity is already per claim, and weighted by the count."
        )
    return formula


def _allows_zero(severity: str | Model, formula: Formula) -> bool:
    """Return whether `severity` names a family that supports a cost of zero."""
    family = Family.from_name(getattr(severity, "family", None) or "gamma")
    return not formula.log_response and (family.power or 0) < 2


def _has_default_path(part: str | Model) -> bool:
    return isinstance(part, PenalizedModel) and part.penalty is None


def _settle_part(name: str, part: str | Model, dataset: Dataset, path_step: int) -> Model:
    """Return the settled `part`, with every `path_step`-th of its default penalties."""
    model = make_default_model(part, dataset) if isinstance(part, str) else part
    check_model_tags(f"The {name} model", model.tags, dataset)
    settled = wrap_response_transform(model, dataset).settle(dataset)
    if path_step == 1:
        return settled
    assert isinstance(model, PenalizedModel)
    penalties = [dict(setting.values)["penalty"] for setting in settled.settings(dataset)[::path_step]]
    return _settle_part(name, replace(model, penalty=penalties), dataset, 1)
