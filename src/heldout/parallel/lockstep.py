"""Run functions in lockstep, so that one pass over the data serves a request from each of them."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any, TypeVar

Request = TypeVar("Request")
Reply = TypeVar("Reply")
Result = TypeVar("Result")

_CANCELLED = object()


def run_in_lockstep(
    tasks: Sequence[Callable[[Callable[[Request], Reply]], Result]],
    serve: Callable[[Mapping[int, Request]], Mapping[int, Reply]],
) -> list[Result]:
    """Return the result of each of `tasks`, whose argument is a function that submits a request and waits.

    Once every unfinished task has submitted one, `serve` maps the requests, by task index, to their replies.
    A function cannot be suspended, so each task has a thread. Only one runs at a time, and in order.
    """
    messages: SimpleQueue[tuple[str, Any]] = SimpleQueue()
    inboxes = [SimpleQueue[Any]() for _ in tasks]

    def run_task(index: int) -> None:
        def wait_for_reply() -> Any:
            if (reply := inboxes[index].get()) is _CANCELLED:
                inboxes[index].put(_CANCELLED)  # a task that catches the error must not block again
                raise CancelledError
            return reply

        def submit(request: Request) -> Any:
            messages.put(("request", request))
            return wait_for_reply()

        try:
            wait_for_reply()
            messages.put(("result", tasks[index](submit)))
        except BaseException as error:
            messages.put(("error", error))

    results: dict[int, Result] = {}
    replies: Mapping[int, Any] = dict.fromkeys(range(len(tasks)))
    try:
        for index in replies:  # daemons, so that Ctrl-C never waits for a task
            threading.Thread(target=copy_context().run, args=(run_task, index), daemon=True).start()
        while replies:
            requests: dict[int, Request] = {}
            for index in sorted(replies):
                inboxes[index].put(replies[index])
                kind, value = messages.get()
                if kind == "error":
                    raise value
                (requests if kind == "request" else results)[index] = value
            replies = serve(requests) if requests else {}
    finally:
        for inbox in inboxes:  # releases the threads after an exception or an interrupt
            inbox.put(_CANCELLED)
    return [results[index] for index in range(len(tasks))]
