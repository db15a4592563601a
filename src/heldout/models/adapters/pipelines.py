"""Pipelines as lists of steps, so that the candidates of a grid can share their leading transformers."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from copy import copy, deepcopy
from hashlib import blake2b
from typing import Any, NamedTuple

import cloudpickle


class FittedPrefix(NamedTuple):
    """Transformers that were fitted once for several candidates, or the exception that one of them raised."""

    candidates: list[int]
    transformers: tuple[Any, ...]
    X: Any  # the output of `fit_transform`
    other_inputs: Sequence[Any]  # the outputs of `transform`
    error: Exception | None = None


def _is_passthrough(step: Any) -> bool:
    return step is None or (isinstance(step, str) and step == "passthrough")


def split_steps(estimator: Any) -> list[Any]:
    """Return the transformers and final estimator of a plain, valid `Pipeline`, or else `[estimator]`."""
    from sklearn import get_config
    from sklearn.pipeline import Pipeline

    if type(estimator) is not Pipeline or get_config()["enable_metadata_routing"]:
        return [estimator]
    if any(
        value for name, value in vars(estimator).items() if name != "steps"
    ):  # caching, logging, callbacks
        return [estimator]
    try:
        estimator._validate_steps()
    except (TypeError, ValueError):
        return [estimator]
    if _is_passthrough(estimator.steps[-1][1]):
        return [estimator]
    return [step for _, step in estimator.steps if not _is_passthrough(step)]


def join_steps(estimator: Any, steps: Sequence[Any]) -> Any:
    """Return a copy of `estimator` in which `steps` replace those that `split_steps` returns."""
    if split_steps(estimator)[0] is estimator:
        return steps[0]
    pipeline, replacements = copy(estimator), iter(steps)
    pipeline.steps = [
        (name, step if _is_passthrough(step) else next(replacements)) for name, step in estimator.steps
    ]
    return pipeline


def compute_fingerprint(estimator: Any) -> Hashable:
    """Return a key that two unfitted estimators, or lists of them, share only if they are equal."""
    try:
        return blake2b(cloudpickle.dumps(estimator)).digest()
    except Exception:  # an estimator that cannot be pickled is shared with no other
        return object()


def group_by(indices: Iterable[int], get_key: Callable[[int], Hashable]) -> list[list[int]]:
    """Return `indices` in groups of equal key, in order of first appearance."""
    indices, groups = list(indices), dict[Hashable, list[int]]()
    for index in indices:
        groups.setdefault(get_key(index) if len(indices) > 1 else None, []).append(index)
    return list(groups.values())


def fit_prefixes(
    prefixes: Mapping[int, Sequence[Any]], X: Any, y: Any, other_inputs: Sequence[Any] = ()
) -> Iterator[FittedPrefix]:
    """Fit each candidate's transformers on `X` and `y`, with every distinct leading run fitted once.

    The traversal is depth-first, so only one branch's outputs are in memory. Each transformer gets a copy of
    its input, since some write to it. The outputs are shared: a consumer that may write must copy them.
    """
    from sklearn.base import clone

    def descend(node: FittedPrefix) -> Iterator[FittedPrefix]:
        depth = len(node.transformers)
        if complete := [index for index in node.candidates if len(prefixes[index]) == depth]:
            yield node._replace(candidates=complete)
        remaining = (index for index in node.candidates if len(prefixes[index]) > depth)
        for group in group_by(remaining, lambda index: compute_fingerprint(prefixes[index][depth])):
            try:
                transformer = clone(prefixes[group[0]][depth])
                output = _fit_transform(transformer, deepcopy(node.X), deepcopy(y))
                other_outputs = [transformer.transform(deepcopy(values)) for values in node.other_inputs]
            except Exception as error:
                yield node._replace(candidates=group, error=error)
            else:
                yield from descend(
                    FittedPrefix(group, (*node.transformers, transformer), output, other_outputs)
                )

    return descend(FittedPrefix(list(prefixes), (), X, other_inputs))


def _fit_transform(transformer: Any, X: Any, y: Any) -> Any:
    if hasattr(transformer, "fit_transform"):
        return transformer.fit_transform(X, y)
    return transformer.fit(X, y).transform(X)
