"""Resolve models and data into an `EvaluationSetup`, the first step of every function that fits."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from heldout.data.dataset import Dataset
from heldout.data.loading import LoadedTable, load_table, resolve_column_name
from heldout.data.options import DataOptions
from heldout.data.validation.external import validate_test_set
from heldout.data.validation.offsets import check_offsets
from heldout.data.validation.prepare import PreparedData, validate_table
from heldout.errors import InputError
from heldout.families import Family
from heldout.formula.parser import Name
from heldout.formula.terms import Formula, FormulaCandidate, check_candidate_count, parse_formula
from heldout.messages import format_setting
from heldout.models.adapters.prototypes import is_estimator
from heldout.models.base import Model, Setting, check_accepts_missing, check_model_tags
from heldout.models.baseline import MeanModel
from heldout.models.parse_model import get_model_class, is_formula_field, parse_model
from heldout.models.resolve import (
    ROLE_PREFIX,
    Expansion,
    FormulaContext,
    RoleModel,
    make_default_model,
    wrap_procedure,
)
from heldout.splits import Split

BASELINE_LABEL = "baseline"


@dataclass(frozen=True, eq=False)
class CandidateGroup:
    """The candidates that share a fit: one model with one formula."""

    model: Model
    dataset: Dataset
    path: str  # the user's model; a range in its formula may expand to several groups
    labels: Sequence[str]
    settings: Sequence[Setting]
    family: Family | None = None  # the fitted family, set only if the formula has an offset

    @property
    def offset_scale(self) -> str | None:
        return (
            None if self.family is None else "log" if self.dataset.formula.log_response else self.family.link
        )


@dataclass(frozen=True, eq=False)
class EvaluationSetup:
    """The candidate groups, prepared data and options of one run."""

    candidate_groups: Sequence[CandidateGroup]
    prepared: PreparedData
    options: DataOptions
    test: PreparedData | None = None

    @property
    def dataset(self) -> Dataset:
        return self.prepared.dataset

    @property
    def labels(self) -> list[str]:
        return [label for group in self.candidate_groups for label in group.labels]

    def build_baseline(self) -> CandidateGroup:
        """Build the intercept-only model. Like R's null model, it keeps an offset that all models add on one scale."""
        reference = min(self.candidate_groups, key=lambda group: group.dataset.formula.log_response)
        formula, family = reference.dataset.formula, reference.family
        offset_specs = {
            (group.dataset.formula.offsets, group.offset_scale) for group in self.candidate_groups
        }
        if family is None or len(offset_specs) > 1:
            dataset = _restrict_to_formula(self.dataset, Formula(formula.response, False, True, ()))
            return CandidateGroup(
                wrap_procedure(MeanModel(), dataset), dataset, BASELINE_LABEL, [BASELINE_LABEL], [Setting()]
            )
        dataset = _restrict_to_formula(
            self.dataset, Formula(formula.response, formula.log_response, True, (), formula.offsets)
        )
        has_default_link = formula.log_response or family.link == dataset.schema.family.link
        model = (
            make_default_model("", dataset)
            if has_default_link
            else get_model_class("glm")("", family.name, family.link)  # type: ignore[call-arg]
        )
        return CandidateGroup(
            wrap_procedure(model, dataset).settle(dataset),
            dataset,
            BASELINE_LABEL,
            [BASELINE_LABEL],
            [Setting()],
        )


class _ModelSpec(NamedTuple):
    label: str | None
    model: Model | str  # a bare formula has no kind until the family is known


def build_setup(
    models: Any, data: Any, options: DataOptions, splits: Sequence[Split] = (), reserved: Sequence[str] = ()
) -> EvaluationSetup:
    """Load `data` and call `validate_data`."""
    return validate_data(load_table(data, options.read, lazy=True), models, options, splits, reserved)


def validate_data(
    table: LoadedTable,
    models: Any,
    options: DataOptions,
    splits: Sequence[Split] = (),
    reserved: Sequence[str] = (),
    test: Any = None,
) -> EvaluationSetup:
    """Parse `models`, validate `table` and any `test` set for them, and build the candidate groups.

    `reserved` names further role columns, which `.` excludes and which must not be missing.
    """
    specs, data = _parse_model_specs(models), table.raw_input
    labeled_models = [(label, model) for label, model in specs if isinstance(model, Model)]
    options = replace(
        options,
        family=_get_declared_family(specs) if options.family is None else options.family,
        weights=resolve_column_name(options.weights, data),
        exposure=resolve_column_name(options.exposure, data),
        groups=resolve_column_name(options.groups, data),
        keeps_original_columns=any(model.tags.needs_original_columns for _, model in labeled_models),
    )
    roles = options.get_roles() | {
        key: value for split in splits for key, value in split.get_required_columns().items()
    }
    role_models = [model for _, model in labeled_models if isinstance(model, RoleModel)]
    roles |= {ROLE_PREFIX + name: name for model in role_models for name in model.get_role_columns()}
    roles |= {ROLE_PREFIX + name: name for name in reserved}
    names = (resolve_column_name(role, data) for role in roles.values())
    role_columns = [table.columns.resolve_name(name) for name in names if isinstance(name, str)]

    def parse(text: str, nest: bool = False) -> Expansion:
        return parse_formula(text, table.columns.names, table.columns.resolve_name, role_columns, nest=nest)

    def get_response() -> str | None:
        others = (model for _, model in specs if not (isinstance(model, RoleModel) and model.needs_response))
        responses = (expand_formulas(model, False)[0][0].response.key for model in others)
        return next(responses, table.response and str(Name(table.response)))

    def expand_formulas(model: Model | str, nest: bool) -> Expansion:
        if isinstance(model, RoleModel):
            context = FormulaContext(parse, table.columns.resolve_name, get_response, options.exposure)
            return model.expand_formulas(context)
        return parse(_get_formula_text(model, table), nest)

    expansions = [
        expand_formulas(spec.model, isinstance(spec.model, str) or spec.model.tags.fits_all_degrees)
        for spec in specs
    ]
    check_candidate_count(
        sum(len(variants) for expansion in expansions for _, variants in expansion), "The list of models"
    )
    formulas = [formula for expansion in expansions for formula, _ in expansion]
    in_memory_names = (
        label or model.get_name() for label, model in labeled_models if not model.tags.accepts_streaming
    )
    prepared = validate_table(table, formulas, roles, options, next(in_memory_names, None))
    for split in splits:
        split.check_row_count(prepared.row_counts.total)
    candidate_groups = []
    for (label, model), expansion in zip(specs, expansions, strict=True):
        is_named = not isinstance(model, str)  # a bare formula's label does not name its kind
        if isinstance(model, str):
            model = make_default_model(model, prepared.dataset.with_formula(expansion[0][0]))
        if expansion[0][0].degrees and not model.tags.fits_all_degrees:
            expansion = expand_formulas(model, False)
        candidate_groups += [
            _build_candidate_group(
                label, is_named, model, _restrict_to_formula(prepared.dataset, formula), variants
            )
            for formula, variants in expansion
        ]
    check_candidate_count(sum(len(group.labels) for group in candidate_groups), "The list of models")
    if options.exposure is not None:
        _check_offsets(candidate_groups, options.exposure, table)
    test_data = None if test is None else validate_test_set(test, prepared, options)
    if test_data:
        incomplete_keys = test_data.dataset.schema.incomplete_keys
        for group in candidate_groups:
            check_accepts_missing(group.path, group.model.tags, group.dataset.formula, incomplete_keys)
    return EvaluationSetup(_deduplicate_labels(candidate_groups), prepared, options, test_data)


def _get_declared_family(specs: Sequence[_ModelSpec]) -> str | None:
    """Return the family that the models agree on, if they declare any."""
    declared = (getattr(spec.model, "family", None) for spec in specs)
    names = {Family.from_name(name).scored_name for name in declared if name}
    if "binomial" in names:  # a classifier declares multinomial, which covers two classes
        names.discard("multinomial")
    return names.pop() if len(names) == 1 else None


def _check_offsets(candidate_groups: Sequence[CandidateGroup], exposure: Any, table: LoadedTable) -> None:
    """Refuse an offset that contains `exposure`. Groups with the same offsets and scale share one check."""
    name = table.columns.resolve_name(exposure) if isinstance(exposure, str) else "exposure"
    distinct = {
        (group.dataset.formula.offsets, group.offset_scale): group for group in reversed(candidate_groups)
    }
    for (_, scale), group in reversed(distinct.items()):
        if scale is not None:
            check_offsets(
                group.dataset,
                _get_formula_text(group.model, table),
                name,
                scale,
                table.columns.resolve_name,
            )


def _restrict_to_formula(dataset: Dataset, formula: Formula) -> Dataset:
    """Restrict `dataset` to `formula`, so that a streamed table reads only the columns it needs."""
    return dataset.with_formula(formula).select_predictors(formula.inputs)


def _parse_model_specs(models: Any) -> list[_ModelSpec]:
    """Normalize a model, list or dict to labeled specs, parsing any strings."""
    if isinstance(models, Mapping):
        pairs = [(str(label), model) for label, model in models.items()]
    else:
        pairs = [(None, model) for model in (models if isinstance(models, list | tuple) else [models])]  # type: ignore[misc]
    if not pairs:
        raise InputError("There is no model to fit. Give at least one, such as y ~ x.")
    specs = []
    for label, model in pairs:
        if isinstance(model, str):
            parsed_label, model = parse_model(model)
            label = label or parsed_label  # type: ignore[assignment]
        elif is_estimator(model):
            from heldout.models.kinds.estimator import Estimator

            model = Estimator(model, encode=False)  # it receives X as scikit-learn would pass it
        elif not isinstance(model, Model):
            raise InputError(
                f"A {type(model).__name__} is not a model. Give a formula, a model such as Linear(), or "
                "a scikit-learn estimator; and give the models before the data."
            )
        specs.append(_ModelSpec(label, model))
    return specs


def _get_formula_text(model: Model | str, table: LoadedTable) -> str:
    """Return the model's formula, which defaults to `y ~ .` for an (X, y) pair."""
    text = model if isinstance(model, str) else model.formula
    if text is None and table.response is not None:
        return f"{Name(table.response)} ~ ."
    if not isinstance(text, str):
        example = 'Estimator(estimator, "y ~ x")' if hasattr(model, "estimator") else "y ~ x"
        raise InputError(
            f"{type(model).__name__} needs a formula, such as {example}, unless the data are a pair (X, y)."
        )
    return text


def _build_candidate_group(
    label: str | None, is_named: bool, model: Model, dataset: Dataset, variants: list[FormulaCandidate]
) -> CandidateGroup:
    """Bind `model` to `dataset`, and derive each candidate's label and setting."""
    check_model_tags(label or variants[0].text, model.tags, dataset)
    family = model.fitted_family(dataset) if dataset.formula.offsets else None
    name, fixed_options = (model.get_name() if is_named else ""), _get_non_default_options(model)
    model = wrap_procedure(model, dataset).settle(dataset)
    model_settings = model.settings(dataset)
    labels, settings = [], []
    for setting, variant in zip(
        model_settings, variants if variants[1:] else variants * len(model_settings), strict=True
    ):
        values = (*variant.values, *setting.values)
        varied_text = format_setting(values if model_settings[1:] else variant.values)
        options_text = format_setting(
            [*setting.values, *(pair for pair in fixed_options if pair[0] not in dict(setting.values))]
        )
        prefix = f"{name}({options_text})" if options_text else name
        default_label = f"{prefix}: {variant.text}" if prefix and model.formula else prefix or variant.text
        labels.append(
            default_label if label is None else f"{label} ({varied_text})" if varied_text else label
        )
        settings.append(Setting(values, setting.flexibility + sum(value for _, value in variant.values)))
    path = label or ": ".join(filter(None, [name, model.formula]))
    return CandidateGroup(model, dataset, path, labels, settings, family)


def _get_non_default_options(model: Model) -> list[tuple[str, Any]]:
    """Return the scalar options that differ from their defaults, to distinguish models of one kind."""
    field_values = (
        (field, getattr(model, field.name)) for field in fields(model) if not is_formula_field(field)
    )
    return [
        (field.name, value)
        for field, value in field_values
        if isinstance(value, str | int | float) and value != field.default
    ]


def _deduplicate_labels(candidate_groups: list[CandidateGroup]) -> list[CandidateGroup]:
    """Append " #2", " #3" and so on to repeated labels."""
    label_counts = Counter([BASELINE_LABEL])

    def make_unique(label: str) -> str:
        label_counts[label] += 1
        return label if label_counts[label] == 1 else make_unique(f"{label} #{label_counts[label]}")

    return [
        replace(group, labels=[make_unique(label) for label in group.labels]) for group in candidate_groups
    ]
