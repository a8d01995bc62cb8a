import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from milvus_phh.search.coalescing import MAX_RUNNING_BATCHES, Coalescer


class BlockedCoalescer:
    """A coalescer whose slots for the key "key" are taken until `release` is called."""

    def __init__(self, pool):
        self.coalescer, self.pool, self.released = Coalescer(), pool, threading.Event()
        started = threading.Semaphore(0)

        def block(items):
            started.release()
            self.released.wait(30)
            return items

        for _ in range(MAX_RUNNING_BATCHES):
            pool.submit(self.coalescer.submit, "key", None, block)
            started.acquire()

    def enqueue(self, item, process_batch):
        future, queue = (
            self.pool.submit(self.coalescer.submit, "key", item, process_batch),
            self.coalescer._queues["key"],
        )
        while not (queue.open_batch and item in queue.open_batch.items):
            time.sleep(0.001)
        return future


@pytest.fixture
def blocked():
    with ThreadPoolExecutor(MAX_RUNNING_BATCHES + 4) as pool:
        yield (coalescer := BlockedCoalescer(pool))
        coalescer.released.set()


def test_waiting_calls_run_as_one_batch(blocked):
    batches = []
    futures = [blocked.enqueue(n, lambda items: batches.append(items) or [-item for item in items]) for n in (1, 2, 3)]
    blocked.released.set()
    assert [future.result() for future in futures] == [-1, -2, -3]
    assert batches == [[1, 2, 3]]


def test_call_with_another_key_runs_at_once_in_its_own_thread(blocked):
    assert blocked.coalescer.submit("other", 1, lambda items: [threading.get_ident()]) == threading.get_ident()
    assert "other" not in blocked.coalescer._queues


def test_error_reaches_every_caller_of_batch(blocked):
    futures = [blocked.enqueue(n, lambda items: 1 / 0) for n in (1, 2)]
    blocked.released.set()
    assert [type(future.exception()) for future in futures] == [ZeroDivisionError] * 2


def test_interrupt_of_first_caller_does_not_fail_others(blocked):
    def interrupt(items):
        raise KeyboardInterrupt

    first, second = blocked.enqueue(1, interrupt), blocked.enqueue(2, list)
    blocked.released.set()
    assert isinstance(first.exception(), KeyboardInterrupt)
    assert second.result() == 2
