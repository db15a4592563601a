"""A wrapper that lets any executor carry closures."""

import pickle
from collections.abc import Sequence
from io import BytesIO
from typing import Any

from heldout.errors import InputError


class Pickled:
    """`value` is pickled once, and only if it leaves the process. It is unpickled on first use.

    The objects in `excluded` are replaced by None wherever `value` refers to them.
    """

    def __init__(self, value: Any, excluded: Sequence[object] = (), payload: bytes | None = None) -> None:
        self._value, self._excluded, self._payload = value, excluded, payload
        self._is_loaded = payload is None

    @property
    def value(self) -> Any:
        if not self._is_loaded:
            try:
                self._value, self._is_loaded = _Unpickler(BytesIO(self.payload)).load(), True
            except Exception as error:
                raise PicklingFailedError(
                    f"A task or its result cannot be unpickled ({error!r}). Install the same packages on the "
                    "workers as here, or leave out executor."
                ) from error
        return self._value

    @property
    def payload(self) -> bytes:
        if self._payload is None:
            try:
                self._payload = _serialize_value(self._value, {id(excluded) for excluded in self._excluded})
            except Exception as error:
                raise PicklingFailedError(
                    f"A task or its result cannot be pickled for the executor ({error!r}). Remove that object "
                    "from the model, or leave out executor."
                ) from error
        return self._payload

    def __reduce__(self) -> tuple[Any, ...]:
        return Pickled, (None, (), self.payload)


class PicklingFailedError(InputError):
    """A value cannot move between processes."""


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, _: object) -> None:
        return None


def _serialize_value(value: Any, excluded_ids: set[int]) -> bytes:
    import cloudpickle

    class ExcludingPickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> str | None:
            return "excluded" if id(value) in excluded_ids else None

    buffer = BytesIO()
    (ExcludingPickler if excluded_ids else cloudpickle.Pickler)(buffer).dump(value)
    return buffer.getvalue()
