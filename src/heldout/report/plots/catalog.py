"""The catalog of plots. A new plot is one function that returns a `Plot`, and one `PlotSpec` here."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from heldout.diagnostics.effects import find_effect_sources
from heldout.diagnostics.exhibits import compute_exhibits
from heldout.diagnostics.fits import find_sole_numeric_predictor
from heldout.diagnostics.out_of_bag import compute_out_of_bag_curves
from heldout.diagnostics.run import ComparisonRun, RankingRun
from heldout.errors import InputError
from heldout.messages import format_count, format_list, format_suggestion
from heldout.report import review
from heldout.report.page import Section
from heldout.report.plots import (
    comparison,
    diagnostics,
    effects,
    errors,
    fits,
    importance,
    selection,
    variability,
)
from heldout.report.plots.canvas import Plot
from heldout.report.tables import CandidateT, get_error_key, group_by_model
from heldout.results.variability import BootstrapRecord, DecompositionRecord

SubjectT = TypeVar("SubjectT")
PlotFactories = dict[str, Callable[[], Plot]]  # by kind

MAX_PLOTS_PER_KIND = 12

_PLOTS = Section("Plots")
_CANDIDATES = Section("How the candidates compare")
_HELD_OUT = Section("Held-out predictions against what happened")
_EFFECTS = Section(
    "The effect of each term",
    [
        "Each plot shows what one term adds to the linear predictor, with the other terms held fixed. Shading is "
        "a pointwise interval given the chosen smoothness, and the gray bars show where the data lie."
    ],
)
_PREDICTORS = Section(
    "By predictor, from the worst fit down",
    [
        "Dots are what happened, and lines are what the models expected of rows that they had not seen. Shading "
        "shows how far chance alone may put a dot from the best model's line, if that model is right and the "
        "rows are independent. Dots that leave it in a pattern point to an effect that the model misses."
    ],
)


@dataclass(frozen=True)
class PlotSpec(Generic[SubjectT]):
    """A kind of plot. With `list_names` it is a family, whose members are `kind:NAME`."""

    kind: str
    build: Callable[..., Plot]  # takes the subject, and the name in a family
    section: Section | Callable[[SubjectT], Section] = _PLOTS
    list_names: Callable[[SubjectT], Iterable[str]] | None = None
    is_available: Callable[[SubjectT], object] = bool
    requirement: str = ""  # what makes it available, for error messages
    is_first: Callable[[SubjectT], bool] | None = None  # moves it to the front, where it is the default
    is_in_report: Callable[[SubjectT], object] = bool  # without being requested
    list_report_names: Callable[[SubjectT], Iterable[str]] | None = None  # if not the whole family


def _get_paths(candidates: Sequence[CandidateT]) -> dict[str, list[CandidateT]]:
    """Return the scored models that have several candidates, best first, each sorted by flexibility."""
    return {
        f"{path[0].model}": sorted(path, key=lambda candidate: candidate.flexibility)
        for path in sorted(group_by_model(candidates), key=lambda path: min(map(get_error_key, path)))
        if path[1:] and min(map(get_error_key, path)) < np.inf
    }


def _count_scored_models(candidates: Sequence[CandidateT]) -> int:
    return len({candidate.model for candidate in candidates if candidate.test_error is not None})


def _models_amounts(run: ComparisonRun) -> bool:
    """Return whether the response is a rate, a cost or a probability."""
    is_amount = run.setup.options.exposure is not None or run.setup.dataset.formula.log_response
    return is_amount or run.ranking.family != "gaussian"


def _has_predictors(run: ComparisonRun) -> bool:
    ((group_index, _),) = run.get_fit_indices(run.leaders[:1])
    return bool(run.evaluation.candidate_groups[group_index].dataset.formula.inputs)


def _list_omitted_columns(run: ComparisonRun) -> list[str]:
    exhibits = compute_exhibits(run)
    return [
        name
        for name, bins in exhibits.omitted.items()
        if name not in exhibits.factors and not bins.is_outcome
    ]


_RANKING_PLOTS: list[PlotSpec[RankingRun]] = [
    PlotSpec("differences", comparison.plot_differences, _CANDIDATES),
    PlotSpec(
        "errors",
        comparison.plot_errors,
        _CANDIDATES,
        is_first=lambda run: len(run.ranking.candidates) == 1,
        is_in_report=lambda run: not run.ranking.candidates[1:] or group_by_model(run.ranking.candidates)[1:],
    ),
    PlotSpec(
        "path",
        lambda run, model: errors.plot_path(run.ranking, _get_paths(run.ranking.candidates)[model]),
        _CANDIDATES,
        lambda run: _get_paths(run.ranking.candidates),
        requirement="a model with several candidates, as in poly(x, 1..5)",
        is_first=lambda run: _count_scored_models(run.ranking.candidates) == 1,
    ),
    PlotSpec(
        "selection",
        selection.plot_selection,
        _CANDIDATES,
        selection.find_selecting_candidates,
        requirement="a model that selects terms in each fold, such as subset, stepwise or lasso",
    ),
]
_DIAGNOSTIC_PLOTS: list[PlotSpec[ComparisonRun]] = [
    PlotSpec(
        "curve",
        fits.plot_fitted_curves,
        _CANDIDATES,
        is_available=find_sole_numeric_predictor,
        requirement="a comparison of models that all use one numeric predictor and no offset",
    ),
    PlotSpec(
        "learning", errors.plot_learning_curve, _CANDIDATES, is_in_report=lambda run: False
    ),  # it refits
    PlotSpec(
        "importance",
        importance.plot_importance,
        _CANDIDATES,
        is_available=_has_predictors,
        requirement="a best candidate that uses a predictor",
        is_in_report=lambda run: False,  # it refits
    ),
    PlotSpec(
        "dislocation",
        diagnostics.plot_dislocation,
        review.build_dislocation_section,
        lambda run: review.list_dislocations(run) if run.ranking.reference else (),
        requirement="a reference and another candidate, for a response that is never negative",
    ),
    PlotSpec(
        "confusion",
        diagnostics.plot_confusion,
        _HELD_OUT,
        is_available=lambda run: run.leaders[0].confusion,
        requirement="held-out predictions of classes",
    ),
    PlotSpec(
        "residuals",
        fits.plot_residuals,
        _HELD_OUT,
        is_available=lambda run: not run.setup.dataset.schema.classes,
        requirement="held-out predictions of a number",
    ),
    PlotSpec("calibration", diagnostics.plot_calibration, _HELD_OUT),
    PlotSpec(
        "roc",
        diagnostics.plot_roc,
        _HELD_OUT,
        is_available=lambda run: (roc := compute_exhibits(run).roc) and np.isfinite(roc[0]).all(),
        requirement="held-out predictions of two classes",
    ),
    PlotSpec(
        "precision-recall",
        diagnostics.plot_precision_recall,
        _HELD_OUT,
        is_available=lambda run: (roc := compute_exhibits(run).roc) and np.isfinite(roc[0]).all(),
        requirement="held-out predictions of two classes",
    ),
    PlotSpec(
        "lift",
        diagnostics.plot_lift,
        _HELD_OUT,
        is_available=lambda run: len(run.setup.dataset.schema.classes) <= 2,
        requirement="held-out predictions of a number or of two classes",
        is_in_report=_models_amounts,
    ),
    PlotSpec(
        "gini",
        diagnostics.plot_lorenz,
        _HELD_OUT,
        is_available=lambda run: compute_exhibits(run).gini,
        requirement="held-out predictions of two classes, or of a number that is never negative",
        is_in_report=lambda run: _models_amounts(run) and not run.ranking.positive,
    ),
    PlotSpec(
        "double-lift",
        diagnostics.plot_double_lift,
        _HELD_OUT,
        is_available=lambda run: compute_exhibits(run).double_lift,
        requirement="two candidates with a finite test error, each predicting a number or two classes",
        is_in_report=_models_amounts,
    ),
    PlotSpec(
        "effect",
        effects.plot_effect,
        _EFFECTS,
        find_effect_sources,
        requirement="a model with a penalized term, such as s(x)",
    ),
    PlotSpec("factor", diagnostics.plot_factor, _PREDICTORS, lambda run: compute_exhibits(run).factors),
    PlotSpec(
        "omitted",
        diagnostics.plot_factor,
        review.build_omitted_section,
        _list_omitted_columns,
        requirement="a column that no candidate uses, in a table that fits in memory",
        list_report_names=review.find_missed_columns,
    ),
    PlotSpec(
        "out-of-bag",
        errors.plot_out_of_bag,
        _CANDIDATES,
        compute_out_of_bag_curves,
        requirement="a comparison that includes a forest",
    ),
]
_DECOMPOSITION_PLOTS: list[PlotSpec[DecompositionRecord]] = [
    PlotSpec(
        "parts",
        variability.plot_components,
        is_available=lambda result: (
            _count_scored_models(result.candidates) > 1 or not _get_paths(result.candidates)
        ),
    ),
    PlotSpec(
        "path",
        lambda result, model: variability.plot_trade_off(result, _get_paths(result.candidates)[model]),
        list_names=lambda result: _get_paths(result.candidates),
    ),
    PlotSpec(
        "pointwise",
        variability.plot_pointwise,
        is_available=lambda result: (
            result.best and result.best.pointwise and result.points.x is not None and result.loss == "mse"
        ),
        requirement="a decomposition of squared error along one predictor",
    ),
]
_BOOTSTRAP_PLOTS: list[PlotSpec[BootstrapRecord]] = [
    PlotSpec(
        "distribution",
        lambda result, name: variability.plot_distribution(result[name], result.level),
        list_names=lambda result: sorted(  # the intercept is rarely of interest, so it comes last
            (name for name, estimate in result.estimates.items() if estimate.valid),
            key=lambda name: name.endswith("Intercept"),
        ),
    )
]
_SPECS_BY_TYPE: dict[type, Sequence[PlotSpec]] = {  # type: ignore[type-arg]
    BootstrapRecord: _BOOTSTRAP_PLOTS,
    DecompositionRecord: _DECOMPOSITION_PLOTS,
    RankingRun: _RANKING_PLOTS,
    ComparisonRun: _DIAGNOSTIC_PLOTS,
}
PLOT_REQUIREMENTS = {spec.kind: spec.requirement for specs in _SPECS_BY_TYPE.values() for spec in specs}


@dataclass(frozen=True)
class PlotCatalog(Generic[SubjectT]):
    """The plots of one result. Each is computed only when its factory is called."""

    subject: SubjectT
    specs: Sequence[PlotSpec[SubjectT]]

    @staticmethod
    def from_subject(subject: SubjectT) -> "PlotCatalog[SubjectT]":
        record = subject.ranking if isinstance(subject, RankingRun) else subject
        if getattr(record, "best", True) is None:
            return PlotCatalog(subject, [])
        specs = (spec for cls, specs in _SPECS_BY_TYPE.items() if isinstance(subject, cls) for spec in specs)
        return PlotCatalog(
            subject, sorted(specs, key=lambda spec: not (spec.is_first and spec.is_first(subject)))
        )

    def get_factories(self, spec: PlotSpec[SubjectT]) -> PlotFactories:
        if not spec.is_available(self.subject):
            return {}
        if spec.list_names is None:
            return {spec.kind: partial(spec.build, self.subject)}
        names = spec.list_names(self.subject)
        return {f"{spec.kind}:{name}": partial(spec.build, self.subject, name) for name in names}

    def list_factories(self) -> PlotFactories:
        return {kind: factory for spec in self.specs for kind, factory in self.get_factories(spec).items()}

    def find_factories(self, kind: str | None) -> PlotFactories:
        """Return the plot `kind`, the plots of the family `kind`, or for None those of the default kind."""
        if not isinstance(kind, str | None):
            raise InputError(
                f'kind must be a string such as "path", not a {type(kind).__name__}. Pass axes as ax=.'
            )
        for spec in self.specs:
            if kind in (None, spec.kind) and (factories := self.get_factories(spec)):
                return factories
            if kind and kind.startswith(f"{spec.kind}:"):
                factories = self.get_factories(spec)
                names = [name for name in factories if name.replace(" ", "") == kind.replace(" ", "")]
                if names:  # a term's label is spaced differently from the formula that the user typed
                    name = kind if kind in names else names[0]
                    return {name: factories[name]}
        kinds = list(self.list_factories())
        if not kinds or kind is None:
            raise InputError(
                "There is nothing to draw, because the result has no estimates. The notes say why."
            )
        if ":" not in kind:
            kinds = list(dict.fromkeys(name.partition(":")[0] for name in kinds))
        if requirement := PLOT_REQUIREMENTS.get(kind):
            kinds_text = format_list(kinds, max_items=len(kinds))
            raise InputError(
                f"This result has no plot {kind}, which needs {requirement}. It has {kinds_text}."
            )
        raise InputError(f"This result has no plot {kind}. {format_suggestion(kind, kinds)}")

    def generate_sections(self, requested: PlotFactories) -> Iterator[Section]:
        """Yield the report's sections of plots: the default ones and those in `requested`."""
        for section in dict.fromkeys(spec.section for spec in self.specs):
            kinds, omitted_count = [], 0
            for spec in (spec for spec in self.specs if spec.section is section):
                available = list(self.get_factories(spec))
                defaults = available if spec.is_in_report(self.subject) else []
                if spec.list_report_names:
                    names = {*spec.list_report_names(self.subject)}
                    defaults = [kind for kind in defaults if kind.partition(":")[2] in names]
                kinds += [
                    kind for kind in available if kind in requested or kind in defaults[:MAX_PLOTS_PER_KIND]
                ]
                omitted_count += len({*defaults} - {*kinds})
            content = section(self.subject) if callable(section) else section
            omitted = f"This page leaves out {format_count(omitted_count, 'further plot')}."
            if kinds or content.tables or content.notes:
                yield replace(content, notes=[*content.notes, *[omitted] * bool(omitted_count)], plots=kinds)
