import multiprocessing
import operator
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from milvus_phh.threads import limit_blas_threads, map_batches, map_parallel


def negate_in_parallel(numbers):
    return list(map_parallel(operator.neg, numbers))


@pytest.mark.parametrize("map_function", [map_batches, map_parallel])
def test_map_yields_results_in_input_order(map_function):
    def negate_after_delay(number):
        if number % 2 == 0:
            time.sleep(0.01)  # so that the next task finishes first
        return -number

    assert list(map_function(negate_after_delay, range(20))) == [-number for number in range(20)]


def test_map_parallel_inside_map_batches_preserves_order():
    batches = ([start, start + 1] for start in range(0, 100, 2))
    assert list(map_batches(negate_in_parallel, batches)) == [[-start, -start - 1] for start in range(0, 100, 2)]


def test_map_batches_cancels_other_tasks_on_failure():
    started_event = threading.Event()

    def run_task(number):
        if number == 0:
            started_event.wait()
            raise KeyboardInterrupt
        for _ in map_parallel(operator.neg, iter(int, 1)):  # an infinite iterator
            started_event.set()

    with pytest.raises(KeyboardInterrupt):
        list(map_batches(run_task, range(3)))
    assert negate_in_parallel([-1]) == [1]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_map_parallel_works_in_forked_child():
    negate_in_parallel(range(100))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(negate_in_parallel, [[-1, -2]]).get(60) == [1, 2]


def test_blas_limit_lasts_until_last_context_exits():
    def get_blas_thread_counts():
        return {library["num_threads"] for library in threadpool_info() if "numpy" in library["filepath"]}

    if not get_blas_thread_counts():
        pytest.skip("NumPy has no bundled BLAS library")

    with threadpool_limits(3, "blas"):
        first_limit, second_limit = limit_blas_threads(), limit_blas_threads()
        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(first_limit.__enter__).result()
            with second_limit:
                other_thread.submit(first_limit.__exit__, None, None, None).result()
                assert get_blas_thread_counts() == {1}
            assert get_blas_thread_counts() == {3}
