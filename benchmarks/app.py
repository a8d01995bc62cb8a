"""Benchmark the calls of a live application: python benchmarks/app.py DATA [STEP ...]

It uses Milvus Lite, or the server at PHH_TEST_URI.
"""

import itertools
import json
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import (
    COMMAND,
    ENVIRONMENT,
    SERVER,
    TOKEN,
    generate_blended_records,
    get_collection_flags,
    measure_command,
    measure_seconds,
    print_row,
    run_steps,
    to_matrix,
)
from pymilvus import MilvusClient
from quality import Split
from speed import open_temporary_index, wait_until_loaded

from milvus_phh import ImageIndex

OWNER_COUNT = 200


def compare_incremental_ingest(data_directory: Path) -> None:
    """Compare P@10 by class on corel5k between an incremental ingest and a bulk ingest of the same rows.

    The incremental collection starts with one record, and grows in batches of 1 to 50.
    """
    split, rng = Split(pq.read_table(data_directory / "corel5k/embedded.parquet"), 0), np.random.default_rng(0)
    queries, table = split.queries[:300], pa.concat_tables([split.database, split.queries[300:]])
    columns = pq.read_table(data_directory / "corel5k/embedded.parquet", columns=["id", "labels"]).to_pydict()
    labels_by_id = dict(zip(columns["id"], map(set, columns["labels"]), strict=True))

    def measure_precision(index: ImageIndex, field: str) -> float:
        results = index.search_many(queries.select(["id", field]))
        return (
            sum(bool(labels_by_id[query_id] & labels_by_id[hit.id]) for query_id, hits in results for hit in hits)
            / 3000
        )

    print_row(
        "Rows", "By photo, grown", "at once", "By tags, grown", "at once", "Longest write, s", "Rows trained on in all"
    )
    with open_temporary_index() as incremental_index:
        stored_count, max_write_seconds, training_sizes = 0, 0.0, set()
        for size in (100, 1000, len(table)):
            while stored_count < size:
                batch = table[stored_count : min(stored_count + int(rng.integers(1, 51)) if stored_count else 1, size)]
                max_write_seconds, stored_count = (
                    max(max_write_seconds, measure_seconds(lambda batch=batch: incremental_index.ingest(batch))),
                    stored_count + len(batch),
                )
                training_sizes.add(incremental_index.encoder.header.trained_rows)
            with open_temporary_index() as bulk_index:
                bulk_index.ingest(table[:size])
                scores = [
                    measure_precision(index, field)
                    for field in ("embedding", "tags")
                    for index in (incremental_index, bulk_index)
                ]
            print_row(f"{size:,}", *scores, max_write_seconds, sum(training_sizes))


def measure_calls(data_directory: Path) -> None:
    """Time the calls at two collection sizes, with the rows divided equally among OWNER_COUNT owners."""
    for row_count in (1000, 100_000):
        table = pa.concat_tables(generate_blended_records(data_directory, row_count, "embedding"))
        table = table.append_column("user", pa.array([f"u{number % OWNER_COUNT}" for number in range(row_count)]))
        table = table.append_column(
            "taken", pa.array((np.datetime64("2001") + np.arange(row_count) * np.timedelta64(1, "h")).astype(str))
        )
        with open_temporary_index() as index, tempfile.TemporaryDirectory() as directory:
            index.ingest(table)
            if SERVER:
                wait_until_loaded(MilvusClient(SERVER, token=TOKEN or ""), index.info().milvus_collection)
            print_row(f"{row_count:,} rows", "Python", "HTTP", "command line")
            with serve_index(index) as http_client:
                print_call_times(index, http_client, table, Path(directory, "export.parquet"))


@contextmanager
def serve_index(index: ImageIndex) -> Iterator[httpx2.Client]:
    """Run `milvus-phh serve` on the collection of `index`, and yield an HTTP client for it."""
    arguments = [*COMMAND, "serve", "--allow-writes", "--port", "0", *get_collection_flags(index)]
    with subprocess.Popen(
        arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, env=ENVIRONMENT
    ) as server:
        try:
            yield httpx2.Client(base_url=re.search(r"http://\S+/", server.stderr.readline())[0], timeout=600)
        finally:
            server.terminate()


def print_call_times(index: ImageIndex, http_client: httpx2.Client, table: pa.Table, export_path: Path) -> None:
    """Time each call through Python, HTTP and the command line. The last call drops the collection."""
    scoped_index, scope, record_id = (
        index.scoped(user="u0"),
        {"scope": json.dumps({"user": "u0"})},
        table["id"][0].as_py(),
    )
    vector, counter, owners = to_matrix(table[:1], "embedding")[0].tolist(), itertools.count(1), itertools.count(1)
    collection, record_path = index.config.milvus.collection, export_path.with_name("one.json")

    def print_times(label: str, repeat_count: int, *calls: Callable[[], object] | None) -> None:
        """Time the Python, HTTP and command-line `calls`. None leaves an empty cell."""
        durations = (
            call and measure_seconds(call, count)
            for call, count in zip(calls, (repeat_count, repeat_count, min(repeat_count, 3)), strict=True)
        )
        print_row(label, *(f"{1000 * seconds:,.0f} ms" if seconds else "" for seconds in durations))

    def bind_request(method: str, path: str, params: dict = scope, **body: object) -> Callable[[], object]:
        return lambda: http_client.request(method, path, params=params, json=body or None).raise_for_status()

    def bind_command(*arguments: object, scoped: bool = True) -> Callable[[], object]:
        return lambda: measure_command(
            *arguments, *get_collection_flags(index), *(("--scope", "user=u0") if scoped else ())
        )

    def make_new_records() -> list[dict]:
        return [{"id": f"new{next(counter)}", "embedding": vector, "tags": ["sky"]}]

    def write_new_records() -> Path:
        record_path.write_text(json.dumps(make_new_records()))
        return record_path

    write_new_records()
    for label, function, path, fields, arguments in [
        (
            "search by vector",
            scoped_index.search,
            "search",
            {"embedding": vector},
            ("search", "--queries", record_path),
        ),
        ("search by a tag", scoped_index.search, "search", {"tags": "sunset"}, ("search", "--tags", "sunset")),
        ("`scan`", lambda limit: list(scoped_index.scan()), "list", {"limit": 1000}, ("list",)),
        ("`copies` of a record", scoped_index.copies, "copies", {"id": record_id}, ("copies", "--id", record_id)),
        ("`suggest_tags`", scoped_index.suggest_tags, "suggest", {"id": record_id}, ("suggest", "--id", record_id)),
    ]:
        print_times(
            f"Scoped {label}",
            15,
            partial(function, **fields),
            bind_request("POST", path, **fields),
            bind_command(*arguments),
        )
    print_times("`newest`, 48 of all", 5, lambda: index.newest(48), bind_request("POST", "newest", {}, limit=48), None)
    print_times("`facets` of all", 3, index.facets, bind_request("GET", "facets", {}), None)
    print_times(
        "`info`, with recall",
        1,
        lambda: index.info(recall=True),
        bind_request("GET", "info", {"recall": True}),
        bind_command("info", scoped=False),
    )
    print_times(
        "`update` of tags",
        11,
        lambda: scoped_index.update(record_id, tags=f"t{next(counter)}"),
        lambda: bind_request("PATCH", "records", scope | {"id": record_id}, tags=f"t{next(counter)}")(),
        lambda: bind_command("update", record_id, "--tags", f"t{next(counter)}")(),
    )
    print_times(
        "Scoped `ingest` of one",
        7,
        lambda: scoped_index.ingest(make_new_records()),
        lambda: bind_request("POST", "records", records=make_new_records())(),
        lambda: bind_command("ingest", write_new_records())(),
    )
    print_times(
        "`delete` of an owner",
        3,
        lambda: index.delete(where={"user": f"u{next(owners)}"}),
        lambda: bind_request("POST", "delete", {}, where={"user": f"u{next(owners)}"})(),
        lambda: bind_command("delete", "--where", f"user=u{next(owners)}", scoped=False)(),
    )
    print_times(
        "Scoped `export`",
        3,
        lambda: scoped_index.export(export_path),
        bind_request("GET", "export"),
        bind_command("export", export_path),
    )
    print_times(
        "`export`",
        1,
        lambda: index.export(export_path),
        bind_request("GET", "export", {}),
        bind_command("export", export_path, scoped=False),
    )
    drop_durations = [measure_seconds(index.drop)]
    restore_durations = [measure_seconds(lambda: index.ingest(export_path)), None]
    drop_durations.append(measure_seconds(bind_request("DELETE", "collection", {"name": collection})))
    restore_durations.append(measure_seconds(bind_command("ingest", export_path, scoped=False)))
    drop_durations.append(measure_seconds(bind_command("drop", "--yes", scoped=False)))
    for label, durations in (("`ingest` of the export", restore_durations), ("`drop`", drop_durations)):
        print_row(label, *(f"{1000 * seconds:,.0f} ms" if seconds else "" for seconds in durations))


if __name__ == "__main__":
    run_steps(__doc__, {"growth": compare_incremental_ingest, "calls": measure_calls})
