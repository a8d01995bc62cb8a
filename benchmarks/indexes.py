"""Compare with Milvus's float indexes: python tests/with_server.py python benchmarks/indexes.py DATA [STEP ...]

All three indexes hold the same records and return the same five fields. Each peer searches with the lowest effort
(`ef` or `nprobe`) at which its recall reaches that of milvus-phh.

`lite` needs no server. `search`, `filtered` and `memory` use the collections that `build` made.
`memory` needs a server that returns freed memory, which would slow the other steps. So keep the data in
PHH_SERVER_DIRECTORY, and run `memory` on a second server, with
MALLOC_ARENA_MAX=1 MALLOC_TRIM_THRESHOLD_=0 MALLOC_MMAP_THRESHOLD_=65536.
"""

import argparse
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from common import SERVER, TOKEN, measure_seconds, print_row, to_matrix, wait_until_indexed
from pymilvus import DataType, MilvusClient
from server import measure_loaded_bytes, merge_segments, wait_until_idle
from sklearn.preprocessing import normalize

from milvus_phh import ImageIndex

QUERY_COUNT, BATCH_SIZE, THREAD_COUNT, ROWS_PER_INSERT, ROUND_COUNT = 500, 100, 32, 5000, 10
LITE_ROWS_PER_INSERT = 500  # Lite slows down on larger requests
PHH_INDEX_NAME = "milvus-phh"
TEXT_FIELDS, JSON_FIELDS = ["id", "file", "title"], ["tags", "metadata"]
FIELDS = TEXT_FIELDS + JSON_FIELDS
VECTOR_SOURCES = {
    384: ["tiny-imagenet/vectors"],
    768: [f"{dataset}/siglip.parquet" for dataset in ("flickr8k", "corel5k", "nuswide-photos")],
}


class PeerIndex(NamedTuple):
    build_parameters: dict[str, int]
    effort_name: str
    efforts: tuple[int, ...]


PEERS = {
    "HNSW": PeerIndex({"M": 16, "efConstruction": 100}, "ef", (10, 12, 16, 20, 24, 28, 32, 40, 48, 64, 96, 128, 256)),
    "IVF_SQ8": PeerIndex({"nlist": 1024}, "nprobe", (4, 6, 8, 12, 16, 20, 24, 28, 32, 40, 48, 64, 96, 128)),
}


class Visibility(NamedTuple):
    """A filter for the records of followed users, and perhaps all public ones."""

    followed_count: int
    includes_public: bool

    def build_where(self) -> dict[str, object]:
        return {"$or": [{"user": FOLLOWED_USERS[: self.followed_count]}, *[{"public": True}] * self.includes_public]}

    def build_expression(self) -> str:
        return (
            f"user in {json.dumps(FOLLOWED_USERS[: self.followed_count])}" + " or public == true" * self.includes_public
        )


FOLLOWED_USERS = [f"u{number}" for number in range(1000)]
VISIBILITIES = [Visibility(1000, True), Visibility(1000, False), Visibility(50, False)]


@dataclass(frozen=True)
class Workload:
    data_directory: Path
    row_count: int
    dimension: int
    visibility: Visibility | None = None

    def get_collection_name(self, index_type: str = "phh") -> str:
        return f"bench_{self.row_count}_{self.dimension}_{index_type}"

    def open_index(self) -> ImageIndex:
        return ImageIndex(SERVER, self.get_collection_name(), token=TOKEN)

    @cached_property
    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        """The stored vectors and the held-out queries.

        If `row_count` exceeds the real vectors, each additional vector is a real one plus half of another.
        """
        tables = [pq.read_table(self.data_directory / path) for path in VECTOR_SOURCES[self.dimension]]
        rng = np.random.default_rng(0)
        real = rng.permutation(normalize(np.vstack([to_matrix(table, "embedding") for table in tables])))
        queries, real = real[:QUERY_COUNT], real[QUERY_COUNT:]
        derived = [normalize(real + rng.permutation(real) / 2) for _ in range(self.row_count // len(real))]
        return np.vstack([real, *derived])[: self.row_count], queries

    @cached_property
    def true_neighbours(self) -> list[set[str]]:
        (stored, queries), indices = self.vectors, np.arange(self.row_count)
        if self.visibility:
            visible_mask = pc.is_in(self.records["user"], pa.array(FOLLOWED_USERS[: self.visibility.followed_count]))
            if self.visibility.includes_public:
                visible_mask = pc.or_(visible_mask, self.records["public"])
            stored = stored[indices := np.flatnonzero(visible_mask)]
        chunks = (np.argpartition(-chunk @ stored.T, 10)[:, :10] for chunk in np.array_split(queries, 10))
        return [set(map(str, indices[rows])) for rows in itertools.chain(*chunks)]

    @cached_property
    def records(self) -> pa.Table:
        """Records with a random MIRFLICKR image's tags, a URL and four metadata values. Half have a title."""
        rng, stored = np.random.default_rng(1), self.vectors[0]
        tag_lists = pq.read_table(self.data_directory / "mirflickr25k-tags/records.parquet")["tags"].to_pylist()
        tags = [tag_lists[index] for index in rng.integers(len(tag_lists), size=self.row_count)]
        users = [f"u{number}" for number in rng.integers(2000, size=self.row_count)]
        seconds_since_2015 = rng.integers(300_000_000, size=self.row_count).astype("timedelta64[s]")
        return pa.table(
            {
                "id": np.arange(self.row_count).astype(str),
                "file": [f"s3://photos/{user}/{index}.jpg" for index, user in enumerate(users)],
                "title": [" ".join(tags[index][:3]).title() if index % 2 else None for index in range(len(tags))],
                "tags": tags,
                "embedding": pa.FixedSizeListArray.from_arrays(stored.ravel(), self.dimension),
                "user": users,
                "taken": (np.datetime64("2015-01-01T00:00:00") + seconds_since_2015).astype(str),
                "likes": rng.geometric(0.05, self.row_count),
                "public": rng.random(self.row_count) < 0.8,
            }
        )


class Searcher(NamedTuple):
    name: str
    search_one: Callable[[np.ndarray], object]
    search_batch: Callable[[np.ndarray], list[list[str]]]

    def measure_recall(self, workload: Workload) -> float:
        batches = np.array_split(workload.vectors[1], QUERY_COUNT // BATCH_SIZE)
        results = [ids for batch in batches for ids in self.search_batch(batch)]
        pairs = zip(results, workload.true_neighbours, strict=True)
        return float(np.mean([len(expected.intersection(ids)) / 10 for ids, expected in pairs]))

    def measure_times(self, queries: np.ndarray, pool: ThreadPoolExecutor) -> tuple[float, float, float]:
        """Return the seconds per query: singly, in a batch, and from concurrent threads."""
        query_iterator = iter(queries)
        return (
            measure_seconds(lambda: self.search_one(next(query_iterator)), 50),
            measure_seconds(lambda: self.search_batch(queries)) / len(queries),
            measure_seconds(lambda: list(pool.map(self.search_one, [*queries] * 3))) / (3 * len(queries)),
        )


def build_phh_index(client: MilvusClient, workload: Workload) -> float:
    """Return the seconds to ingest and index the milvus-phh collection."""
    with workload.open_index() as index:
        index.drop()
        start_time = time.perf_counter()
        index.ingest(workload.records)
        wait_until_indexed(client, index.info().milvus_collection)
        return time.perf_counter() - start_time


def iterate_peer_rows(workload: Workload) -> Iterator[list[dict[str, object]]]:
    for batch in workload.records.to_batches(ROWS_PER_INSERT if SERVER else LITE_ROWS_PER_INSERT):
        fields = batch.select([*TEXT_FIELDS, "tags"]).to_pylist()
        metadata = batch.drop_columns([*TEXT_FIELDS, "tags", "embedding"]).to_pylist()
        vectors = batch["embedding"].flatten().to_numpy().reshape(len(batch), -1).tolist()
        yield [
            record
            | {"title": record["title"] or "", "tags": {"given": record["tags"]}, "metadata": values, "vector": vector}
            | {name: values[name] for name in ("user", "public")}
            for record, values, vector in zip(fields, metadata, vectors, strict=True)
        ]


def insert_peer_rows(client: MilvusClient, workload: Workload, collection: str) -> None:
    schema = client.create_schema()
    for field in TEXT_FIELDS:
        schema.add_field(field, DataType.VARCHAR, max_length=65_535, is_primary=field == "id")
    for field in JSON_FIELDS:
        schema.add_field(field, DataType.JSON)
    schema.add_field("user", DataType.VARCHAR, max_length=100)  # so that a filter needs no JSON
    schema.add_field("public", DataType.BOOL)
    schema.add_field("vector", DataType.FLOAT_VECTOR, dim=workload.dimension)
    client.create_collection(collection, schema=schema)
    for rows in iterate_peer_rows(workload):
        client.insert(collection, rows)
    client.flush(collection)


def create_index(client: MilvusClient, collection: str, index_type: str, parameters: dict[str, int]) -> None:
    indexes = client.prepare_index_params()
    indexes.add_index("vector", index_type, "vector", metric_type="IP", params=parameters)
    client.create_index(collection, indexes)
    if SERVER:
        wait_until_indexed(client, collection)


def build_peer_index(index_type: str, client: MilvusClient, workload: Workload) -> float:
    """Return the seconds to insert, index and load the peer collection.

    Its segments are merged before indexing, untimed, so that each row is indexed only once. Merging requires an index,
    hence the temporary FLAT one.
    """
    collection = workload.get_collection_name(index_type)
    client.drop_collection(collection)
    seconds = measure_seconds(partial(insert_peer_rows, client, workload, collection))
    create_index(client, collection, "FLAT", {})
    merge_segments(client, collection)
    client.drop_index(collection, "vector")
    seconds += measure_seconds(
        partial(create_index, client, collection, index_type, PEERS[index_type].build_parameters)
    )
    return seconds + measure_seconds(partial(client.load_collection, collection))


def create_phh_searcher(index: ImageIndex, *, exact: bool, visibility: Visibility | None = None) -> Searcher:
    options = {"exact": exact, "where": visibility and visibility.build_where()}

    def search_batch(queries: np.ndarray) -> list[list[str]]:
        return [[hit.id for hit in hits] for _, hits in index.search_many(queries, **options)]

    name = f"{PHH_INDEX_NAME}, exact" if exact else PHH_INDEX_NAME
    return Searcher(name, lambda query: index.search(embedding=query, **options), search_batch)


def create_peer_searcher(
    client: MilvusClient, collection: str, index_type: str, expression: str = "", **effort: int
) -> Searcher:
    options = {"search_params": {"params": effort}, "consistency_level": "Eventually", "filter": expression}

    def search_batch(queries: np.ndarray) -> list[list[str]]:
        results = client.search(collection, queries, limit=10, output_fields=FIELDS, **options)
        return [[hit["entity"]["id"] for hit in hits] for hits in results]

    label = ", ".join([index_type, *(f"{parameter} {value}" for parameter, value in effort.items())])
    return Searcher(label, lambda query: search_batch([query]), search_batch)


def select_peer_effort(client: MilvusClient, workload: Workload, index_type: str, target_recall: float) -> Searcher:
    """Return the peer at the lowest effort that reaches `target_recall`, or at its highest."""
    collection, (_, parameter, efforts) = workload.get_collection_name(index_type), PEERS[index_type]
    expression = workload.visibility.build_expression() if workload.visibility else ""
    searchers = [
        create_peer_searcher(client, collection, index_type, expression, **{parameter: effort}) for effort in efforts
    ]
    return next((peer for peer in searchers if peer.measure_recall(workload) >= target_recall), searchers[-1])


def build_indexes(client: MilvusClient, workload: Workload, index_names: Sequence[str]) -> None:
    """Time each index from its first insert until all its rows are indexed, starting on an idle server."""
    builders = {PHH_INDEX_NAME: build_phh_index} | {
        index_type: partial(build_peer_index, index_type) for index_type in PEERS
    }
    print_row("Index", f"ready in, for {len(workload.records):,} rows")
    for index_name in index_names:
        print_row(index_name, f"{builders[index_name](client, workload):.0f} s")
        if index_name == PHH_INDEX_NAME:
            with workload.open_index() as index:
                merge_segments(client, index.info().milvus_collection)
        wait_until_idle()


def print_times(workload: Workload, searchers: list[Searcher], round_count: int = ROUND_COUNT) -> None:
    """Print recall and median times. The searchers are interleaved, so that machine noise affects all of them."""
    batches = itertools.cycle(np.array_split(workload.vectors[1], QUERY_COUNT // BATCH_SIZE))
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        rounds = [
            [searcher.measure_times(batch, pool) for searcher in searchers]
            for batch in itertools.islice(batches, round_count)
        ]
    print_row("Index", "recall@10", "one search", "a query in a batch", f"queries/s from {THREAD_COUNT} threads")
    for searcher, (single, batched, concurrent) in zip(searchers, np.median(rounds, axis=0), strict=True):
        milliseconds = (f"{1000 * value:.2f} ms" for value in (single, batched))
        print_row(searcher.name, searcher.measure_recall(workload), *milliseconds, round(1 / concurrent))


def compare_search(client: MilvusClient, workload: Workload) -> None:
    with workload.open_index() as index:
        for index_type in PEERS:
            client.load_collection(workload.get_collection_name(index_type))
        phh_searcher = create_phh_searcher(index, exact=False)
        target_recall = phh_searcher.measure_recall(workload)
        print_times(
            workload,
            [phh_searcher, *(select_peer_effort(client, workload, index_type, target_recall) for index_type in PEERS)],
        )
        print_times(workload, [create_phh_searcher(index, exact=True)], round_count=1)


def compare_filtered_search(client: MilvusClient, workload: Workload) -> None:
    client.load_collection(workload.get_collection_name("HNSW"))
    with workload.open_index() as index:
        for visibility in VISIBILITIES:
            filtered, searcher = (
                replace(workload, visibility=visibility),
                create_phh_searcher(index, exact=False, visibility=visibility),
            )
            print(visibility)
            print_times(
                filtered, [searcher, select_peer_effort(client, filtered, "HNSW", searcher.measure_recall(filtered))], 3
            )


def measure_tag_search(index: ImageIndex, client: MilvusClient, workload: Workload) -> None:
    """Time a search by tags, beside bare requests that only count the records with any of them."""
    tag_lists = [
        tags for tags in workload.records["tags"][:300].to_pylist() if len(tags) > 2 and "".join(tags).isalnum()
    ]
    table = index.info().milvus_collection
    print_row("Tags", "Search", "Milvus's count of their records")
    for tag_count in (1, 2, 3):
        queries = itertools.cycle(tags[:tag_count] for tags in tag_lists[:21])

        def count_records(queries: Iterator[list[str]] = queries) -> None:
            expression = " or ".join(f'json_contains(tags["terms"], "{tag}")' for tag in next(queries))
            client.query(table, expression, ["count(*)"])

        operations = (lambda queries=queries: index.search(tags=next(queries)), count_records)
        print_row(tag_count, *(f"{1000 * measure_seconds(operation, 21):.0f} ms" for operation in operations))


def compare_lite_search(workload: Workload) -> None:
    """Compare with exact float search in the same Lite file. Lite has no other index for floats."""
    with tempfile.TemporaryDirectory() as directory, ImageIndex(f"{directory}/bench.db") as index:
        index.ingest(workload.records)
        client = MilvusClient(index.milvus_uri)
        insert_peer_rows(client, workload, "floats")
        create_index(client, "floats", "FLAT", {})
        print_times(
            workload, [create_phh_searcher(index, exact=False), create_peer_searcher(client, "floats", "FLAT")], 3
        )
        measure_tag_search(index, client, workload)


def measure_memory(client: MilvusClient, workload: Workload) -> None:
    with workload.open_index() as index:
        collections = {PHH_INDEX_NAME: index.info().milvus_collection}
    collections |= {index_type: workload.get_collection_name(index_type) for index_type in PEERS}
    for index_name, collection in collections.items():
        print_row(index_name, f"{measure_loaded_bytes(client, collection) / 1e6:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "steps",
        nargs="*",
        choices=["build", "search", "filtered", "memory", "lite"],
        help="build and search by default",
    )
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--dimension", type=int, choices=VECTOR_SOURCES, default=384)
    parser.add_argument(
        "--build-only", action="append", choices=[PHH_INDEX_NAME, *PEERS], help="keep the other collections"
    )
    arguments = parser.parse_args()
    steps = {
        "build": partial(build_indexes, index_names=arguments.build_only or [PHH_INDEX_NAME, *PEERS]),
        "search": compare_search,
        "filtered": compare_filtered_search,
        "memory": measure_memory,
    }
    selected_workload = Workload(arguments.data, arguments.rows, arguments.dimension)
    for step in arguments.steps or ["build", "search"]:
        print(f"\n{step}\n")
        if step == "lite":
            compare_lite_search(selected_workload)
        else:
            steps[step](MilvusClient(SERVER, token=TOKEN or ""), selected_workload)
