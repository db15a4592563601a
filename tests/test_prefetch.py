import threading

from heldout.parallel import prefetch


def test_closing_prefetch_does_not_wait_for_the_pending_item(monkeypatch):
    monkeypatch.setattr(prefetch, "get_core_count", lambda: 2)
    started, released, finished = threading.Event(), threading.Event(), threading.Event()

    def generate_items():
        yield 1
        started.set()
        released.wait(timeout=30)
        finished.set()
        yield 2

    items = prefetch.prefetch(generate_items())
    assert next(items) == 1
    started.wait(timeout=30)
    items.close()
    assert not finished.is_set()
    released.set()
