"""Check consistency under random kills and during swaps: python benchmarks/resilience.py DATA [STEP ...]

It uses Milvus Lite, or the server at PHH_TEST_URI. tests/with_server.py starts a server.
"""

import multiprocessing
import os
import random
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from common import TOKEN, generate_blended_records, measure_seconds, print_row, run_steps
from speed import open_temporary_index

from milvus_phh import ImageIndex, PHHError

INITIAL_ROW_COUNT, BATCH_SIZE, KILL_COUNT, SWAP_COUNT = 2000, 20, 50, 5


def get_index_options(index: ImageIndex) -> dict:
    """Return the ImageIndex arguments that reopen the collection of `index`."""
    return {"uri": index.config.milvus.uri, "collection": index.config.milvus.collection, "token": TOKEN}


def run_job(index_options: dict, job: dict | list[dict], pipe: Connection) -> None:
    """Run `job` in a new process group: a dict holds the options of a swap, and a list the records of an ingest.

    The number of acknowledged records is sent to `pipe` at the start and after each batch.
    """
    os.setsid()
    with ImageIndex(**index_options) as index:
        pipe.send(0)
        if isinstance(job, dict):
            index.swap(**job)
        else:
            for start in range(0, len(job), BATCH_SIZE):
                index.ingest(job[start : start + BATCH_SIZE])
                pipe.send(start + BATCH_SIZE)


def count_inconsistencies(index: ImageIndex, records: list[dict]) -> Counter[str]:
    """Count the lost and duplicated rows, and those whose Hamming distance differs from a brute-force search."""
    encoder, hits = index.encoder, index.search(bow=records[0]["bow"], k=10_000, rerank=False)
    query_code, distance_by_id = encoder.encode([{"bow": records[0]["bow"]}]), {hit.id: hit.distance for hit in hits}
    expected_distances = np.bitwise_count(encoder.encode(records) ^ query_code).sum(axis=1)
    actual_distances = [distance_by_id.get(record["id"]) for record in records]
    mismatch_count = sum(
        actual not in (None, expected) for actual, expected in zip(actual_distances, expected_distances, strict=True)
    )
    return Counter(lost=actual_distances.count(None), wrong=mismatch_count, doubled=len(hits) - len(distance_by_id))


def check_kill_recovery(data_directory: Path) -> None:
    """Send SIGKILL to the process group of an ingest or a swap, alternately, and check the collection each time.

    On Lite, the killed process has the database file open.
    """
    rng, context, totals = random.Random(0), multiprocessing.get_context("forkserver"), Counter[str]()
    context.set_forkserver_preload(["milvus_phh.index", "speed"])
    records = next(generate_blended_records(data_directory, INITIAL_ROW_COUNT + 5000, "bow")).to_pylist()
    with open_temporary_index() as index:
        index.ingest(records[:INITIAL_ROW_COUNT], hasher="lsh", bits=64)
        max_delay_seconds, acknowledged_count = (
            {"swap": measure_seconds(lambda: index.swap(seed=1)), "ingest": 0.5},
            INITIAL_ROW_COUNT,
        )
        for trial in range(KILL_COUNT):
            index.close()
            job_type = "swap" if trial % 2 else "ingest"
            job = {"seed": trial + 2} if job_type == "swap" else records[acknowledged_count : acknowledged_count + 400]
            parent_pipe, child_pipe = context.Pipe()
            (process := context.Process(target=run_job, args=(get_index_options(index), job, child_pipe))).start()
            ingested_count = parent_pipe.recv()
            time.sleep(rng.uniform(0, max_delay_seconds[job_type]))
            totals[f"{job_type}s killed"] += process.is_alive()
            if process.is_alive():
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
            while parent_pipe.poll():
                ingested_count = parent_pipe.recv()
            acknowledged_count += ingested_count
            totals.update(count_inconsistencies(index, records[:acknowledged_count]))
            # Retry the job. An ingest is retried up to and including the interrupted batch.
            index.swap(**job) if job_type == "swap" else index.ingest(job[: ingested_count + BATCH_SIZE])
            acknowledged_count += 0 if job_type == "swap" else len(job[ingested_count : ingested_count + BATCH_SIZE])
            totals.update(count_inconsistencies(index, records[:acknowledged_count]))
            totals["miscounted"] += len(index) != acknowledged_count
    print_row(*(f"{name}: {count}" for name, count in totals.items()), f"rows: {acknowledged_count}")


def check_traffic_during_swaps(data_directory: Path) -> None:
    """Run two readers and two writers, each with its own connection, during SWAP_COUNT swaps.

    A reader searches for the newest acknowledged row or for a random one.
    """
    records = next(generate_blended_records(data_directory, 50_000, "bow")).to_pylist()
    stop_event, totals, stored_records, write_durations = threading.Event(), Counter[str](), records[:5000], []

    def write_record(client_index: ImageIndex, rng: random.Random) -> None:
        record = records.pop()
        write_durations.append(measure_seconds(lambda: client_index.ingest([record])))
        stored_records.append(record)
        totals["writes"] += 1

    def search_record(client_index: ImageIndex, rng: random.Random) -> None:
        record = rng.choice([stored_records[-1], rng.choice(stored_records)])
        hits = client_index.search(bow=record["bow"], tags=record["tags"], radius=0, k=500, rerank=False)
        totals.update(searches=1, wrong=record["id"] not in [hit.id for hit in hits])

    def run_client(operation: Callable[[ImageIndex, random.Random], None], seed: int) -> None:
        with ImageIndex(**get_index_options(index)) as client_index:
            rng = random.Random(seed)
            while not stop_event.wait(0.01):
                try:
                    operation(client_index, rng)
                except PHHError as error:
                    totals["failed"] += 1
                    print(error)

    with open_temporary_index() as index, ThreadPoolExecutor(4) as pool:
        index.ingest(stored_records)
        futures = [
            pool.submit(run_client, operation, seed)
            for seed, operation in enumerate((search_record, search_record, write_record, write_record))
        ]
        try:
            for hasher in ("itq", "phh-w", "lsh", "sh", "phh")[:SWAP_COUNT]:
                index.swap(hasher=hasher, bits=128)
        finally:
            stop_event.set()
        for future in futures:
            future.result()
        totals.update(
            count_inconsistencies(index, stored_records), failed=0, miscounted=int(len(index) != len(stored_records))
        )
    print_row(*(f"{name}: {count}" for name, count in totals.items()), f"longest write: {max(write_durations):.1f} s")


if __name__ == "__main__":
    run_steps(__doc__, {"traffic": check_traffic_during_swaps, "kills": check_kill_recovery})
