"""Data generation, timing and table output shared by the benchmarks.

DATA is a directory with corel5k/, nuswide-photos/ and mirflickr25k-tags/, as docs/quality.md describes.
"""

import argparse
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pymilvus import MilvusClient

from milvus_phh import ImageIndex

SERVER, TOKEN = os.environ.get("PHH_TEST_URI"), os.environ.get("PHH_TEST_TOKEN")
ENVIRONMENT = os.environ | {"MILVUS_PHH_TOKEN": TOKEN or ""}
COMMAND = [sys.executable, "-m", "milvus_phh"]


def run_steps(description: str, steps: dict[str, Callable[[Path], None]]) -> None:
    """Run the `steps` named on the command line, or all of them. Each receives the DATA directory."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("steps", nargs="*", help=f"any of {', '.join(steps)}; all by default")
    arguments = parser.parse_args()
    for step_name in arguments.steps or steps:
        print(f"\n{step_name}\n")
        steps[step_name](arguments.data.resolve())


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def measure_seconds(operation: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the median wall-clock time of `repeat_count` calls of `operation`."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        operation()
        durations.append(time.perf_counter() - start_time)
    return float(np.median(durations))


def measure_command(*arguments: object) -> tuple[float, int]:
    """Run a milvus-phh command. Return its duration in seconds and its peak memory in MB, without child processes."""
    start_time, peak_megabytes = time.perf_counter(), 0
    redirections = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    process = subprocess.Popen([*COMMAND, *map(str, arguments)], env=ENVIRONMENT, **redirections)
    while process.poll() is None:
        status_lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        peak_megabytes = max(
            [peak_megabytes, *(int(line.split()[1]) // 1024 for line in status_lines if line.startswith("VmHWM"))]
        )
        time.sleep(0.01)
    if process.returncode:
        raise SystemExit(process.stderr.read().decode())
    return time.perf_counter() - start_time, peak_megabytes


def wait_until_indexed(client: MilvusClient, collection: str) -> None:
    """Block until the server has sealed and indexed all rows of `collection`."""
    client.flush(collection)
    while any(
        client.describe_index(collection, index_name)["pending_index_rows"]
        for index_name in client.list_indexes(collection)
    ):
        time.sleep(0.5)


def get_collection_flags(index: ImageIndex) -> tuple[str, ...]:
    """Return the command-line flags that select the collection of `index`."""
    return "--uri", index.config.milvus.uri, "--collection", index.config.milvus.collection


def to_matrix(table: pa.Table, view: str) -> np.ndarray:
    return table[view].combine_chunks().flatten().to_numpy().astype(np.float32).reshape(len(table), -1)


def get_frequent_tags(table: pa.Table) -> list[str]:
    return [tag for tag, _ in Counter(table["tags"].combine_chunks().flatten().to_pylist()).most_common(1000)]


def to_indicator_matrix(term_lists: pa.ChunkedArray, vocabulary: list[str]) -> np.ndarray:
    """Return a (len(term_lists), len(vocabulary)) matrix that is 1 where a row's list contains the term."""
    # The extra last column collects the out-of-vocabulary terms.
    lists, matrix = term_lists.combine_chunks(), np.zeros((len(term_lists), len(vocabulary) + 1), np.float32)
    matrix[
        lists.value_parent_indices(), pc.index_in(lists.flatten(), pa.array(vocabulary, pa.string())).fill_null(-1)
    ] = 1
    return matrix[:, :-1]


def generate_blended_records(data_directory: Path, row_count: int, view: str, seed: int = 0) -> Iterator[pa.Table]:
    """Yield `row_count` synthetic records. Each blends two corel5k vectors, and has a MIRFLICKR image's tags."""
    source = pq.read_table(data_directory / "corel5k" / ("records.parquet" if view == "bow" else "embedded.parquet"))
    vectors, tag_lists = (
        to_matrix(source, view),
        pq.read_table(data_directory / "mirflickr25k-tags/records.parquet")["tags"],
    )
    vocabulary = set(get_frequent_tags(pa.table({"tags": tag_lists})))
    tag_lists = pa.array([[tag for tag in tags if tag in vocabulary] for tags in tag_lists.to_pylist()])
    rng = np.random.default_rng(seed)
    for start in range(0, row_count, 50_000):
        size = min(50_000, row_count - start)
        first, second, weight = *rng.integers(len(vectors), size=(2, size)), rng.random((size, 1), np.float32)
        if view == "bow":  # counts must stay integers, so splice the two vectors instead of averaging them
            blend = np.where(np.arange(vectors.shape[1]) < weight * vectors.shape[1], vectors[first], vectors[second])
        else:
            blend = weight * vectors[first] + (1 - weight) * vectors[second]
        values = blend.ravel().astype(np.int32 if view == "bow" else np.float32)
        column = pa.ListArray.from_arrays(np.arange(size + 1, dtype=np.int32) * vectors.shape[1], values)
        ids = [f"photo-{seed}-{number}" for number in range(start, start + size)]
        yield pa.table({"id": ids, "tags": tag_lists.take(rng.integers(len(tag_lists), size=size)), view: column})
