"""The drop-one and add-one table of a model's terms, by held-out error."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from heldout.api.call_record import record_call
from heldout.api.comparison import Comparison
from heldout.data.loading import LoadedTable, load_table
from heldout.data.options import DataOptions
from heldout.errors import InputError
from heldout.evaluation.evaluate import CrossValidation, RepeatedFolds, assign_folds, score_predictions
from heldout.evaluation.scoring import HeldOutPredictions
from heldout.evaluation.setup import CandidateGroup, EvaluationSetup, validate_data
from heldout.formula.parser import Name
from heldout.formula.terms import Formula, check_candidate_count
from heldout.formula.variables import Term, get_term_label
from heldout.io.options import ReadOptions
from heldout.messages import format_list
from heldout.models import refit
from heldout.models.adapters.prototypes import is_estimator
from heldout.models.base import Model
from heldout.models.parse_model import parse_model
from heldout.models.resolve import RoleModel, make_default_model, wrap_procedure
from heldout.models.subsets.submodels import find_marginal_terms
from heldout.models.subsets.variants import cross_validate_variants, get_unpenalized_family
from heldout.parallel.limits import one_blas_thread
from heldout.parallel.progress import show_progress
from heldout.report.formatting import name_error
from heldout.results.comparison import Ranking
from heldout.selection.ranking import RankingOptions, rank_candidates
from heldout.splits import OutOfBag, resolve_split
from heldout.typing import (
    ClassLabel,
    ColumnLike,
    ExecutorLike,
    LossLike,
    MissingRule,
    ModelLike,
    SplitLike,
    TableLike,
    ThresholdLike,
)

_VERDICT_NOTES = {
    ("-", "worse"): "Keep {}: the {worse} without {it}.",
    ("-", "better"): "Drop {}: the {better} without {it}.",
    ("-", "tied"): "The data do not establish whether the model needs {}.",
    ("+", "better"): "Add {}: the {better} with {it}.",
    ("+", "worse"): "Do not add {}: the {worse} with {it}.",
    ("+", "tied"): "The data do not establish a gain from adding {}.",
}


@record_call
def compare_terms(
    model: ModelLike,
    data: TableLike,
    *,
    add: str | Sequence[str] = (),
    cv: SplitLike | None = None,
    threshold: ThresholdLike | None = None,
    family: str | None = None,
    loss: LossLike | None = None,
    weights: ColumnLike | None = None,
    exposure: ColumnLike | None = None,
    groups: ColumnLike | None = None,
    positive: ClassLabel | None = None,
    missing: MissingRule = "drop",
    level: float = 0.95,
    seed: int = 0,
    executor: ExecutorLike | None = None,
    read: ReadOptions | None = None,
) -> Comparison:
    """Compare a model with itself minus each of its terms, and plus each term of `add`.

    Parameters
    ----------
    model : str or Model
        A model with one candidate. A term that is marginal to one of its interactions is not dropped.
    data : path, data frame, dict of columns or (X, y)
        The table. All variants use the same rows.
    add : str or list of str, optional
        Terms to try, such as ``"region"``, ``"age:sex"`` or ``"s(power)"``. ``"."`` tries every unused column.
    cv, threshold, family, loss, weights, exposure, groups, positive, missing, level, seed, executor, read
        As in `compare`.

    Returns
    -------
    Comparison
        The model is the `reference`, and the variants have the labels ``"- term"`` and ``"+ term"``. The
        verdicts allow for the number of variants.

    Examples
    --------
    >>> import heldout as ho
    >>> table = {"x": list(range(60)), "z": [0, 1, 1] * 20, "y": [x + x % 4 for x in range(60)]}
    >>> result = ho.compare_terms("y ~ x", table, add="z")
    >>> result["- x"].verdict, result["+ z"].verdict
    ('worse', 'tied')
    """
    read = read or ReadOptions()
    options = DataOptions(
        family, loss, weights, exposure, groups, positive, threshold, missing, level, seed, executor, read
    )
    additions, split = [add] if isinstance(add, str) else add, resolve_split(10 if cv is None else cv)
    if not isinstance(additions, list | tuple) or not all(
        isinstance(text, str) and text.strip() for text in additions
    ):
        raise InputError(f"add must be a term or a list of terms, such as 'age:sex', not {add!r}.")
    if isinstance(split, OutOfBag):
        raise InputError(
            "compare_terms needs folds that all variants share, and cv='oob' has none. Use cv=10."
        )
    with one_blas_thread(), np.errstate(all="ignore"):
        table = load_table(data, read, lazy=True)
        setup = validate_data(table, _extend_model(model, additions, table), options, [split])
        setup = replace(setup, candidate_groups=_build_variants(setup, additions))
        evaluation = score_predictions(_cross_validate(setup, assign_folds(setup.dataset, split)))
        ranking = rank_candidates(setup, evaluation, RankingOptions(reference=setup.labels[0]), {})
    ranking = replace(ranking, notes=(*_describe_verdicts(ranking), *ranking.notes))
    return Comparison(**vars(ranking), _setup=setup, _evaluation=evaluation, _test_data=setup.prepared)


def _extend_model(model: ModelLike, additions: Sequence[str], table: LoadedTable) -> list[object]:
    """Return `model`, followed by a copy with each of `additions` in its formula."""
    parsed = parse_model(model)[1] if isinstance(model, str) else model
    if isinstance(parsed, str):
        return [model, *(f"{parsed} + ({addition})" for addition in additions)]
    if is_estimator(parsed) and not additions:
        return [model]
    if not isinstance(parsed, Model) or isinstance(parsed, RoleModel):
        raise InputError(
            f"compare_terms takes one model with one formula, such as y ~ x + z, not a {type(parsed).__name__}."
        )
    text = parsed.formula or (table.response and f"{Name(table.response)} ~ .")
    return [model, *(replace(parsed, formula=text and f"{text} + ({addition})") for addition in additions)]


def _build_variants(setup: EvaluationSetup, additions: Sequence[str]) -> list[CandidateGroup]:
    """Return the model and its variants. `setup` holds the model, and then the model with each of `additions`."""
    if len(setup.labels) > 1 + len(additions):
        raise InputError(
            "compare_terms takes one candidate. Select one with compare, and give its setting, "
            "as in poly(x, 2) or ridge(penalty=1)."
        )
    reference, *extended_groups = setup.candidate_groups
    formula = reference.dataset.formula
    required = set[Term]().union(*find_marginal_terms(formula).values())
    variants = {
        f"- {get_term_label(term)}": tuple(other for other in formula.terms if other != term)
        for term in formula.terms
        if term not in required
    }
    for addition, group in zip(additions, extended_groups, strict=True):
        extended = group.dataset.formula
        marginal_terms = find_marginal_terms(extended)
        new_terms = [t for t in extended.terms if t not in formula.terms]
        if (extended.offsets, extended.intercept) != (formula.offsets, formula.intercept):
            raise InputError(f"add={addition!r} changes an offset or the intercept. Use compare for that.")
        if not new_terms and addition.strip() != ".":
            raise InputError(f"add={addition!r} has no term that the model lacks. Omit it.")
        for term in new_terms:
            included = {*formula.terms, *marginal_terms[term], term}
            variants[f"+ {get_term_label(term)}"] = tuple(
                other for other in extended.terms if other in included
            )
    if not variants:
        raise InputError("The model has no term to drop. Give terms to try with add.")
    check_candidate_count(len(variants), "compare_terms")
    return [
        reference,
        *(_build_variant(setup, label, replace(formula, terms=terms)) for label, terms in variants.items()),
    ]


def _build_variant(setup: EvaluationSetup, label: str, formula: Formula) -> CandidateGroup:
    reference = setup.candidate_groups[0]
    dataset = setup.dataset.with_formula(formula).select_predictors(formula.inputs)
    model = refit.unwrap_model(reference.model)
    text = model.formula and f"{model.formula} {label}"
    # Only least squares and GLMs can be fitted without a predictor.
    needs_default = not formula.terms and get_unpenalized_family(model, reference.dataset) is None
    model = make_default_model(text or "", dataset) if needs_default else replace(model, formula=text)
    model = wrap_procedure(model, dataset).settle(dataset)
    return replace(reference, model=model, dataset=dataset, path=label, labels=[label])


def _cross_validate(setup: EvaluationSetup, folds: RepeatedFolds) -> CrossValidation:
    """Cross-validate the variants together where they can share work, and otherwise one by one."""
    groups = [*setup.candidate_groups, setup.build_baseline()]
    formulas, repeats = [group.dataset.formula for group in setup.candidate_groups], []
    for assignment in folds.repeats:
        cross_fits = cross_validate_variants(groups[0].model, setup.dataset, formulas, assignment)
        with show_progress(len(groups)) as report_progress:
            for index, group in enumerate(groups):
                if index not in cross_fits:
                    cross_fits[index] = refit.cross_validate(group.model, group.dataset, assignment)
                    report_progress(len(cross_fits))
        repeats.append(HeldOutPredictions(assignment, [cross_fits[index] for index in range(len(groups))]))
    fits = [
        cross_fit.fit or refit.fit_or_fail(group.model, group.dataset)
        for group, cross_fit in zip(groups, repeats[0].cross_fits, strict=True)
    ]
    return CrossValidation(groups, folds, repeats, fits)


def _describe_verdicts(ranking: Ranking) -> Iterator[str]:
    """Yield a sentence for each kind of variant and verdict, with the terms in order of their effect."""
    variants = sorted(ranking.candidates[1:], key=lambda candidate: -abs(candidate.difference or 0))
    better, worse = ("higher", "lower") if ranking.greater_is_better else ("lower", "higher")
    changes = {"better": f"{name_error(ranking)} is {better}", "worse": f"{name_error(ranking)} is {worse}"}
    for (sign, verdict), template in _VERDICT_NOTES.items() if ranking.reference else ():
        if terms := [
            variant.label[2:]
            for variant in variants
            if (variant.label[0], variant.verdict) == (sign, verdict)
        ]:
            yield template.format(
                format_list(terms, max_items=12), it="each" if terms[1:] else "it", **changes
            )
