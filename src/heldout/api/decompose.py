"""Decompose each candidate's test error into bias², variance and noise."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from heldout.api.call_record import record_call
from heldout.api.report_mixin import ReportMixin
from heldout.bias_variance.divergences import resolve_divergence
from heldout.bias_variance.linear_smoothers import decompose_exactly
from heldout.bias_variance.noise import TrueDistribution
from heldout.bias_variance.refitting import (
    BootstrapSampler,
    ErrorComponents,
    RefitSampler,
    SimulationSampler,
    decompose_by_refitting,
    replace_rows,
)
from heldout.bias_variance.truth import (
    NoiseEstimate,
    find_single_predictor,
    get_reserved_columns,
    resolve_truth_and_noise,
)
from heldout.data.block import RESPONSE, Block
from heldout.data.loading import resolve_column_name
from heldout.data.options import DataOptions
from heldout.errors import InputError
from heldout.evaluation.setup import CandidateGroup, EvaluationSetup, build_setup
from heldout.inference.verdicts import find_best_index
from heldout.io.options import ReadOptions
from heldout.losses import Loss
from heldout.messages import format_count, format_list, format_warnings
from heldout.models.base import Failure
from heldout.models.kinds.frequency_severity import FrequencySeverity
from heldout.numerics import Array
from heldout.parallel.limits import one_blas_thread
from heldout.resampling.replicates import ResamplingUnits, check_resample_count
from heldout.results.comparison import to_finite_or_none
from heldout.results.variability import (
    CandidateDecomposition,
    DecompositionRecord,
    EvaluationPoints,
    PointwiseComponents,
)
from heldout.selection.ranking import describe_loss
from heldout.typing import ArrayLike, ClassLabel, ColumnLike, ExecutorLike, ModelsLike, TableLike

if TYPE_CHECKING:
    import pandas as pd

_MAX_POINTWISE_CELL_COUNT = 2_000_000  # per pointwise component, over all candidates
_MAX_RELATIVE_SE = 0.2  # a larger ratio of Monte Carlo error to test error gets a note
_COMPONENT_NAMES = ("bias2", "variance", "noise", "bias2_plus_noise", "train_error", "test_error")
_INFINITE_LOSS_FAILURE = Failure(
    "infinite",
    "some refits rule out a response that can occur, or leave the family's range. "
    "Simplify the model, or use the loss mse or brier.",
)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Decomposition(DecompositionRecord, ReportMixin):
    """The result of `decompose`. Indexing by label gives a `CandidateDecomposition`.

    Attributes
    ----------
    candidates : tuple of CandidateDecomposition
        The components of each candidate.
    best : CandidateDecomposition or None
        The candidate with the lowest expected test error.
    approximate : bool
        Whether the truth was unknown, so that the rows were resampled.
    noise_source : str or None
        How the noise was obtained.
    notes : tuple of str
        Warnings, such as on large Monte Carlo errors.

    Examples
    --------
    >>> import heldout as ho
    >>> table = {"x": [0, 1, 2, 3], "f": [0, 2, 4, 6], "y": [1, 1, 5, 6]}
    >>> ho.decompose("y ~ poly(x, 1..2)", table, truth="f", noise_sd=1).table()["variance"].round(2).tolist()
    [0.5, 0.75]
    """

    _setup: EvaluationSetup

    def table(self) -> "pd.DataFrame":
        """Tabulate the components of each candidate's test error.

        Returns
        -------
        DataFrame
            One row for each candidate. Columns ending in `_se` hold Monte Carlo errors.

        Examples
        --------
        >>> import heldout as ho
        >>> table = {"x": [0, 1, 2, 3], "f": [0, 2, 4, 6], "y": [1, 1, 5, 6]}
        >>> result = ho.decompose("y ~ x", table, truth="f", noise_sd=1)
        >>> result.table()["noise"].tolist()
        [1.0]
        """
        import pandas as pd

        rows = [
            {
                name: getattr(candidate, name)
                for name in ("label", *_COMPONENT_NAMES, "status", "route", "model")
            }
            | {f"{name}_se": se for name, se in candidate.monte_carlo_se.items()}
            | {name: value for name, value in candidate.setting.items() if not hasattr(candidate, name)}
            for candidate in self.candidates
        ]
        return pd.DataFrame(rows).dropna(axis=1, how="all")

    def pointwise(self, label: str | None = None) -> "pd.DataFrame":
        """Tabulate one candidate's components at each row.

        Parameters
        ----------
        label : str, optional
            The candidate's label. It defaults to the best's.

        Returns
        -------
        DataFrame
            One row for each evaluation point, indexed like the input.

        Examples
        --------
        >>> import heldout as ho
        >>> table = {"x": [0, 1, 2, 3], "f": [0, 2, 4, 6], "y": [1, 1, 5, 6]}
        >>> result = ho.decompose("y ~ x", table, truth="f", noise_sd=1)
        >>> result.pointwise()["variance"].round(2).tolist()  # the leverages
        [0.7, 0.3, 0.3, 0.7]
        """
        import pandas as pd

        candidate, index = self.best if label is None else self[label], self._setup.prepared.index
        if candidate is None or candidate.pointwise is None:
            raise InputError(f"label={label!r} has no components. Choose a candidate whose status is ok.")
        columns = {
            "x": self.points.x,
            "y": self.points.y,
            "truth": self.points.truth,
            **vars(candidate.pointwise),
        }
        return pd.DataFrame(
            {name: values for name, values in columns.items() if values is not None},
            index=self.points.row if index is None else index[self.points.row],
        )


@record_call
def decompose(
    model: ModelsLike,
    data: TableLike,
    *,
    truth: ColumnLike | Callable[..., ArrayLike] | None = None,
    noise_sd: float | ColumnLike | Callable[..., ArrayLike] | None = None,
    dispersion: float | None = None,
    refits: int = 200,
    simulate: bool = False,
    threshold: float | None = None,
    family: str | None = None,
    loss: str | Loss | None = None,
    weights: ColumnLike | None = None,
    exposure: ColumnLike | None = None,
    groups: ColumnLike | None = None,
    positive: ClassLabel | None = None,
    missing: str = "drop",
    level: float = 0.95,
    seed: int = 0,
    executor: ExecutorLike | None = None,
    read: ReadOptions | None = None,
) -> Decomposition:
    """Decompose each candidate's expected test error into bias², variance and noise.

    Parameters
    ----------
    model : str, Model, list or dict
        One or several models, as in `compare`.
    data : path, data frame, dict of columns or (X, y)
        The table. All rows are held in memory.
    truth : str, array or callable, optional
        The response's true mean: a column, one value for each row, or a function of the table. Without it,
        the rows are resampled, and bias² and noise are reported only as their sum unless `noise_sd` is given.
    noise_sd : float, str, array or callable, optional
        The SD of the noise, a column of SDs, or the estimator ``"replicates"`` or ``"differences"``.
    dispersion : float, optional
        The dispersion of a Gamma, inverse Gaussian or Tweedie response. By default it is estimated.
    refits : int, default 200
        The number of simulated responses or resamples, at least 50.
    simulate : bool, default False
        Whether to simulate even where the exact decomposition is available.
    threshold, family, loss, weights, exposure, groups, positive, missing, level, seed, executor, read
        As in `compare`.

    Returns
    -------
    Decomposition
        A `CandidateDecomposition` for each candidate.

    Examples
    --------
    >>> import heldout as ho
    >>> table = {"x": [0, 1, 2, 3], "f": [0, 2, 4, 6], "y": [1, 1, 5, 6]}
    >>> best = ho.decompose("y ~ x", table, truth="f", noise_sd=1).best
    >>> round(best.bias2, 9), round(best.variance, 9), best.noise  # 2 coefficients / 4 rows
    (0.0, 0.5, 1.0)
    """
    option_values = (
        family,
        loss,
        weights,
        exposure,
        groups,
        positive,
        threshold,
        missing,
        level,
        seed,
        executor,
    )
    options = DataOptions(*option_values, read or ReadOptions())
    options.check_plain_procedure("decompose")
    check_resample_count(refits, "refits", 50)
    if truth is None and (simulate or dispersion is not None):
        raise InputError("simulate and dispersion need a truth to simulate around. Give truth, or omit them.")
    truth, noise_sd = resolve_column_name(truth, data), resolve_column_name(noise_sd, data)
    with one_blas_thread(), np.errstate(all="ignore"):
        setup = build_setup(model, data, options, reserved=get_reserved_columns(truth, noise_sd))
        dataset = replace_rows(setup.dataset, setup.dataset.gather())
        block, divergence = dataset.gather(), resolve_divergence(dataset.schema)
        true_distribution, noise = resolve_truth_and_noise(
            truth, noise_sd, dispersion, setup, dataset, divergence
        )
        point_indices = np.arange(
            0, len(block), -(-len(block) * len(setup.labels) // _MAX_POINTWISE_CELL_COUNT)
        )

        def decompose_group(group: CandidateGroup) -> ErrorComponents:
            """Decompose one group's errors: exactly if possible, otherwise by simulation or resampling."""
            group_dataset = replace(dataset, layout=group.dataset.layout)
            sampler: RefitSampler
            if true_distribution is None:
                units = ResamplingUnits.from_groups(len(block), block.group, dataset.seed)
                sampler = BootstrapSampler(group.model, group_dataset, divergence, units)
            elif isinstance(group.model, FrequencySeverity):
                raise InputError(
                    f"{group.path} needs claim counts, and a truth simulates only the cost. Omit truth, so that "
                    "the rows are resampled."
                )
            elif not simulate and (
                exact := decompose_exactly(group.model, group_dataset, true_distribution, point_indices)
            ):
                return exact
            else:
                sampler = SimulationSampler(group.model, group_dataset, divergence, true_distribution)
            return decompose_by_refitting(sampler, refits, point_indices, executor)

        components = [decompose_group(group) for group in setup.candidate_groups]
        return _build_decomposition(setup, components, block, point_indices, true_distribution, noise, refits)


def _build_decomposition(
    setup: EvaluationSetup,
    group_components: Sequence[ErrorComponents],
    block: Block,
    point_indices: Array,
    truth: TrueDistribution | None,
    noise: NoiseEstimate | None,
    refits: int,
) -> Decomposition:
    """Assemble the `Decomposition` from each candidate group's components."""
    point_noise = noise and noise._replace(by_row=noise.by_row[point_indices])
    candidates = [
        _build_candidate(group, setting_index, components, point_noise)
        for group, components in zip(setup.candidate_groups, group_components, strict=True)
        for setting_index in range(len(group.labels))
    ]
    best_index = find_best_index(np.array([candidate.test_error for candidate in candidates], dtype=float))
    routes = {components.route for components in group_components}
    predictor, schema = find_single_predictor(setup), setup.dataset.schema
    route_descriptions = {
        "exact": "partly exact" if len(routes) > 1 else "exact",
        "simulated": f"{refits:,} simulated responses",
        "resampled": f"{refits:,} resamples of the {'groups' if setup.dataset.grouped else 'rows'}",
    }
    method = [format_count(len(block), "row"), "truth unknown" if truth is None else "truth given"]
    method += [route_descriptions[route] for route in sorted(routes)]
    if routes != {"exact"}:
        method.append(f"seed {setup.dataset.seed}")
    return Decomposition(
        candidates=tuple(candidates),
        best=None if best_index is None else candidates[best_index],
        points=EvaluationPoints(
            row=block.input_index[point_indices],
            x=block[predictor[0]][point_indices] if predictor else None,
            x_name=predictor[1] if predictor else None,
            y=block.y[point_indices],
            y_name=setup.prepared.encoder.column_spec.get_label(RESPONSE),
            truth=truth.mean[point_indices] if truth and truth.mean.ndim == 1 else None,
            weight=block.weights[point_indices],
        ),
        approximate=truth is None,
        noise_source=noise.source if noise else None,
        notes=(
            *setup.prepared.notes,
            *_generate_notes(setup, group_components, candidates, len(point_indices)),
        ),
        loss=schema.loss.name,
        measure=describe_loss(setup),
        method=", ".join(method),
        rows=len(block),
        rows_dropped=setup.prepared.row_counts.total - len(block),
        refits=None if routes == {"exact"} else int(refits),
        seed=setup.dataset.seed,
        family=schema.family.name,
        _setup=setup,
    )


def _name_components(systematic: Any, variance: Any, noise: Any, against_truth: bool) -> dict[str, Any]:
    """Return the components by name. The arguments may be scalars or arrays."""
    bias2_plus_noise = systematic + noise if against_truth else systematic
    bias2 = systematic if against_truth else None if noise is None else systematic - noise
    components = {"bias2": bias2, "variance": variance, "noise": noise, "bias2_plus_noise": bias2_plus_noise}
    return components | {"test_error": bias2_plus_noise + variance}


def _build_candidate(
    group: CandidateGroup,
    setting_index: int,
    components: ErrorComponents,
    noise: NoiseEstimate | None,
) -> CandidateDecomposition:
    """Build the record of the candidate at `setting_index`, with its Monte Carlo errors."""
    setting, against_truth = group.settings[setting_index], components.route != "resampled"
    record = CandidateDecomposition(
        label=group.labels[setting_index],
        route=components.route,
        model=group.path,
        setting=dict(setting.values),
        flexibility=setting.flexibility,
    )
    if failure := components.failures.get(
        setting_index,
        None if np.isfinite(components.means[:2, setting_index]).all() else _INFINITE_LOSS_FAILURE,
    ):
        return replace(record, status=failure.status, reason=failure.reason[:1].upper() + failure.reason[1:])

    def name_means(means: Array, noise: float | None) -> dict[str, Any]:
        return _name_components(means[0], means[1], noise, against_truth) | {"train_error": means[2]}

    standard_errors = {}
    if components.monte_carlo_deviations is not None:
        deviations = name_means(
            components.monte_carlo_deviations[:, :, setting_index].T, 0.0 if noise else None
        ) | {"noise": None}
        standard_errors = {
            name: np.sqrt(np.mean(deviation**2))
            for name, deviation in deviations.items()
            if deviation is not None
        }
    if noise and noise.se:
        standard_errors |= {
            name: np.hypot(standard_errors.get(name, 0), noise.se)
            for name in ("noise", "bias2_plus_noise", "test_error")
        }
    systematic, variance, average = components.pointwise[:, setting_index]
    by_row = _name_components(systematic, variance, noise and noise.by_row, against_truth)
    mean_components = name_means(components.means[:, setting_index], noise.mean if noise else None)
    means: dict[str, Any] = {name: to_finite_or_none(value) for name, value in mean_components.items()}
    return replace(
        record,
        **means,
        monte_carlo_se={name: to_finite_or_none(value) for name, value in standard_errors.items()},
        pointwise=PointwiseComponents(mean_prediction=average, **by_row),
    )


def _generate_notes(
    setup: EvaluationSetup,
    group_components: Sequence[ErrorComponents],
    candidates: Sequence[CandidateDecomposition],
    point_count: int,
) -> Iterator[str]:
    """Yield notes on fit warnings, negative bias², large Monte Carlo errors and omitted rows."""
    yield from format_warnings(warning for components in group_components for warning in components.warnings)
    if negative_labels := [candidate.label for candidate in candidates if (candidate.bias2 or 0) < 0]:
        yield (
            f"Bias² comes out negative for {format_list(negative_labels, max_items=3)}: it is within the "
            "error of the noise estimate, or that estimate is too high."
        )
    if imprecise_labels := [
        candidate.label
        for candidate in candidates
        if (candidate.monte_carlo_se.get("test_error") or 0) > _MAX_RELATIVE_SE * (candidate.test_error or 0)
    ]:
        yield f"Outlying refits make the components of {format_list(imprecise_labels, max_items=3)} imprecise."
    if unscored_count := group_components[0].unscored_count:
        yield f"{format_count(unscored_count, 'row')} fell out of too few resamples to be scored. Use more refits."
    if setup.dataset.grouped and group_components[0].route != "resampled":
        yield "Given a truth, every row has noise of its own, whatever its group."
    if point_count < setup.dataset.row_count:
        yield f"The pointwise components cover {point_count:,} evenly spaced rows. The totals use every row."
