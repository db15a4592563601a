"""Run one task on every partition of a table."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from heldout.errors import InputError
from heldout.parallel import map_tasks
from heldout.parallel.pickling import Pickled

Result = TypeVar("Result")
Job = tuple[Any, Any]  # a partition, which Dask may have yet to compute, and the task's second argument


def map_partitions(
    task: Callable[[Any, Any], Result], jobs: Sequence[Job], executor: Any
) -> Iterator[Result]:
    """Yield the result of `task` for each of `jobs`, in order."""
    # A task may hold a result, and through it the executor and every partition, which must not be pickled.
    function = partial(_run_on_partition, Pickled(task, excluded=(jobs, executor)))
    return map_tasks(function, *zip(*jobs, strict=True), executor=executor)


def _run_on_partition(task: Pickled, partition: Any, argument: Any) -> Any:
    if hasattr(type(partition), "compute"):
        try:
            partition = partition.compute(scheduler="sync")
        except Exception as error:  # any other type of error would be reported as a model's failure
            raise InputError(f"Dask could not compute a partition of the table: {error!r}") from error
    return task.value(partition, argument)
