"""The model for scikit-learn-compatible estimators, which are cloned and refitted for every fold."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any, Self

from heldout.data.dataset import Dataset
from heldout.errors import InputError
from heldout.messages import format_list
from heldout.models.adapters.early_stopping import UNGROUPED_VALIDATION_WARNING, ignores_groups
from heldout.models.adapters.estimator_fit import EstimatorFit, FittedEstimator
from heldout.models.adapters.features import FeatureEncoder, OffsetTransform, check_feature_matrix
from heldout.models.adapters.frames import EncodedInput, RawInput
from heldout.models.adapters.grid_fitter import GridFitter
from heldout.models.adapters.out_of_bag import cross_validate_oob
from heldout.models.adapters.prototypes import (
    ParameterSpace,
    Prototype,
    build_prototypes,
    get_estimator_name,
    get_final_estimator,
    get_weight_keyword,
    is_classifier,
    is_estimator,
    list_components,
    rejects_missing_values,
    supports_oob,
)
from heldout.models.base import CrossFit, Failure, FitWarning, ModelTags, Setting
from heldout.models.skipping import SkippingModel
from heldout.splits import FoldAssignment
from heldout.typing import SupportsFit


@dataclass(frozen=True)
class _EstimatorField:
    """Makes `estimator` the first positional field of `Estimator`."""

    estimator: SupportsFit


@dataclass(frozen=True)
class Estimator(SkippingModel, _EstimatorField):
    """Any scikit-learn-compatible estimator or pipeline, with one candidate for each point of `grid`.

    Every nested `random_state` that is None is set from the comparison's seed. Within a fold, candidates share
    their unchanged leading transformers, and a grid over the number of trees is one fit. LightGBM and XGBoost
    with early stopping get a tenth of the training rows for validation, in whole groups.

    Parameters
    ----------
    estimator : estimator or pipeline
        An object with `fit`, `predict` and `get_params`. It is cloned, and never changed.
    formula : str, optional
        The response and predictors. It may be omitted if the data are a pair (X, y).
    grid : dict, or list of dicts, optional
        For each parameter, a list of values or, with `n_iter`, a distribution that has an `rvs` method.
    encode : bool, default True
        If true, the estimator receives a numeric DataFrame with factors one-hot encoded. If false, it receives
        the named columns with their own dtypes. An X that is an array stays one if there is no formula.
    n_iter : int, optional
        Sample this many candidates, as `RandomizedSearchCV` would with the comparison's seed as `random_state`.

    Examples
    --------
    >>> import heldout as ho
    >>> from scipy.stats import loguniform
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.svm import SVR
    >>> model = ho.Estimator(SVR(), grid={"C": loguniform(1, 1000)}, n_iter=4)
    >>> len(ho.compare(model, load_diabetes(return_X_y=True), cv=3).candidates)
    4
    """

    grid: ParameterSpace | Sequence[ParameterSpace] | None = None
    encode: bool = True
    n_iter: int | None = None
    _prototypes: tuple[Prototype, ...] = field(default=(), init=False, repr=False)
    _config: Mapping[str, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if not is_estimator(self.estimator):
            raise InputError(
                "Estimator takes an object with fit, predict and get_params, and then the formula, as in "
                f'Estimator(SVR(), "y ~ x"); not {self.estimator!r:.80}.'
            )

    def get_name(self) -> str:
        return get_estimator_name(self.estimator)

    @property
    def family(self) -> str | None:
        """A classifier declares "multinomial", so that an integer response is treated as classes."""
        return "multinomial" if is_classifier(self.estimator) else None

    @property
    def engine(self) -> tuple[type, ...]:
        return tuple(type(part) for part in list_components(self.estimator) if hasattr(part, "fit"))

    @property
    def tags(self) -> ModelTags:
        return ModelTags(
            accepts_streaming=False,
            expensive=True,
            accepts_missing=True,
            needs_original_columns=not self.encode,
            bagged=all(supports_oob(prototype.estimator) for prototype in self._prototypes),
        )

    def settle(self, dataset: Dataset) -> Self:
        from sklearn import get_config

        check_feature_matrix(dataset, self.get_name(), encoded=self.encode)
        if not self.encode:
            RawInput.from_dataset(dataset)
        prototypes = build_prototypes(self.estimator, self.grid, self.n_iter, dataset.seed)
        weighted = OffsetTransform.from_dataset(dataset).remove_offset(dataset.source.sample())[1] is not None
        for prototype in prototypes:
            _check_estimator(prototype.estimator, dataset, weighted)
        settled = copy(self)
        vars(settled).update(_prototypes=prototypes, _config=get_config())
        return settled

    def settings(self, dataset: Dataset) -> list[Setting]:
        return [Setting(tuple(prototype.setting.items())) for prototype in self._prototypes]

    def fit(self, dataset: Dataset) -> EstimatorFit:
        from sklearn import config_context

        if not self._prototypes:  # another model may call this without `settle`
            return self.settle(dataset).fit(dataset)
        block, target, schema = dataset.gather(), OffsetTransform.from_dataset(dataset), dataset.schema
        as_array = schema.has_generated_names and self.formula is None
        build_input = (
            EncodedInput(FeatureEncoder.learn(dataset, block), as_array)
            if self.encode
            else RawInput.from_dataset(dataset, as_array)
        )
        with config_context(**self._config):
            results = GridFitter(self._prototypes, dataset, block, build_input, self._config).fit_all(
                self.skipped
            )
        failures = {index: result for index, result in results.items() if isinstance(result, Failure)}
        fits = {index: result for index, result in results.items() if isinstance(result, FittedEstimator)}
        warnings = [
            FitWarning(UNGROUPED_VALIDATION_WARNING, get_estimator_name(prototype.estimator))
            for prototype in self._prototypes
            if block.group is not None
            and ignores_groups(get_final_estimator(prototype.estimator), len(block))
        ]
        return EstimatorFit(fits, failures, len(results), build_input, target, schema, self._config, warnings)

    def shortcut(self, dataset: Dataset, folds: FoldAssignment) -> CrossFit | None:
        if folds.out_of_bag and self.tags.bagged:
            if dataset.grouped:
                raise InputError(
                    f"{self.get_name()} draws its bootstrap samples row by row, so its out-of-bag error would "
                    "ignore the groups. Use Forest, which samples whole groups, or another split."
                )
            return cross_validate_oob(self.fit(dataset), dataset, len(self._prototypes))
        return None


def _check_estimator(estimator: Any, dataset: Dataset, weighted: bool) -> None:
    """Raise `InputError` if `estimator` cannot handle the response, weights or missing values of `dataset`."""
    name, classes, formula = get_estimator_name(estimator), dataset.schema.classes, dataset.formula
    response = formula.response.label
    if is_classifier(estimator) and not classes:
        raise InputError(
            f"{name} is a classifier, but the response {response} is numeric. Use a regressor or, if its values "
            "are classes, set the family to binomial or multinomial."
        )
    if len(classes) > 2 and not is_classifier(estimator):
        raise InputError(
            f"{name} is a regressor, but the response {response} holds classes. Use a classifier."
        )
    if weighted and not get_weight_keyword(estimator):
        raise InputError(
            f"{name} does not support weights, an exposure or a count's offset, because its fit has no "
            "sample_weight. Use an estimator that has one, or remove them."
        )
    incomplete_columns = sorted(
        formula.inputs[key].label for key in dataset.schema.incomplete_keys & formula.inputs.keys()
    )
    if incomplete_columns and rejects_missing_values(estimator):
        raise InputError(
            f"{name} cannot take missing values, and missing='keep' leaves some in "
            f"{format_list(incomplete_columns)}. Put an imputer before it in a pipeline, or remove that option."
        )
