"""Time each operation and its peer in the same run: python benchmarks/speed.py DATA [STEP ...]

It uses Milvus Lite, or the server at PHH_TEST_URI. tests/with_server.py starts a server. Inputs of 1,000 rows or more
are synthesized by recombining the public datasets.
"""

import http.client
import itertools
import json
import re
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import peers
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
    wait_until_indexed,
)
from PIL import Image
from pymilvus import MilvusClient
from sklearn.cluster import MiniBatchKMeans
from sklearn.preprocessing import normalize

from milvus_phh import ImageIndex, train
from milvus_phh.hashers import sparse_pca
from milvus_phh.search.hits import PUBLIC_COLUMNS

ROW_COUNTS = (1000, 100_000, 1_000_000)


def print_comparison(label: str, phh_seconds: float, peer_seconds: float) -> None:
    print_row(
        label,
        *(
            f"{seconds:.2f} s" if seconds > 0.5 else f"{seconds * 1000:.1f} ms"
            for seconds in (phh_seconds, peer_seconds)
        ),
        f"{peer_seconds / phh_seconds:.1f}×",
    )


@contextmanager
def open_temporary_index(**index_options: object) -> Iterator[ImageIndex]:
    """Yield an empty index. Afterwards, drop it and every collection whose name starts with its name."""
    with tempfile.TemporaryDirectory() as directory:
        prefix = f"bench_{secrets.token_hex(4)}"
        with ImageIndex(SERVER or f"{directory}/bench.db", prefix, token=TOKEN, **index_options) as index:
            yield index
            if SERVER:
                index.drop()
                client = MilvusClient(SERVER, token=TOKEN or "")
                for collection in (name for name in client.list_collections() if name.startswith(prefix)):
                    client.drop_collection(collection)


def compare_hashing(data_directory: Path) -> None:
    for row_count in ROW_COUNTS[:2]:
        table = pa.concat_tables(generate_blended_records(data_directory, row_count, "bow"))
        print_hashing_times(table)


def print_hashing_times(table: pa.Table) -> None:
    peer, encoder = peers.FaissITQ(table), train(table, bits=64)
    features = peer.build_features(table)
    print_comparison(
        f"Train, {len(table):,} rows",
        measure_seconds(lambda: train(table, bits=64), 3),
        measure_seconds(lambda: peer.train(features, 64), 3),
    )
    print_comparison(
        f"Encode, {len(table):,} rows",
        measure_seconds(lambda: encoder.encode(table), 7),
        measure_seconds(lambda: peer.encode(features), 7),
    )


def compare_paper_training(data_directory: Path) -> None:
    """Compare training time with PHH-W as the paper describes it."""
    table = next(generate_blended_records(data_directory, 10_000, "bow"))
    peer_seconds = measure_seconds(lambda: peers.train_paper_phh(table, 64))
    for hasher in ("phh-w", "phh"):
        print_comparison(
            f"Train {hasher}, 10,000 rows",
            measure_seconds(lambda hasher=hasher: train(table, hasher, 64), 3),
            peer_seconds,
        )


def compare_sparse_pca(data_directory: Path) -> None:
    covariance = np.cov(to_matrix(pq.read_table(data_directory / "corel5k/records.parquet"), "bow").T)

    def solve_with_peer() -> None:
        deflated, rho = covariance.copy(), sparse_pca.compute_penalty(covariance, 0.5)
        for _ in range(32):
            axis, _ = peers.solve_plain_admm(deflated, rho, sparse_pca.GAP)
            deflated -= (axis @ deflated @ axis) * np.outer(axis, axis)

    with mock.patch.object(sparse_pca, "HIGH_RANK_WORK", np.inf):  # so that both solve every axis to the same gap
        print_comparison(
            "32 sparse axes of 500 words",
            measure_seconds(lambda: sparse_pca.compute_sparse_axes(covariance, 32, 0.5)),
            measure_seconds(solve_with_peer),
        )


def compare_ingest(data_directory: Path) -> None:
    """Compare ingest, including training, with inserting the same vectors and tags into a float collection."""
    table = pa.concat_tables(generate_blended_records(data_directory, 100_000, "embedding"))

    def format_file_size(uri: str) -> str:
        return "" if SERVER else f"{Path(uri).stat().st_size / 2**20:.0f} MB"

    def insert_peer_rows(client: MilvusClient, collection: str, batch_size: int) -> None:
        tag_values = [{"all": tags} for tags in table["tags"].to_pylist()]
        columns = {"id": table["id"].to_pylist(), "tags": tag_values, "vector": to_matrix(table, "embedding")}
        peers.insert_columns(client, collection, columns, batch_size)
        # `ingest` also waits until its rows are visible.
        client.query(collection, 'id == ""', consistency_level="Strong")

    for store_features in (True, False):
        with open_temporary_index(store_features=store_features) as index:
            seconds = measure_seconds(lambda index=index: index.ingest(table))
            print_row(
                f"milvus-phh, vectors {'stored' if store_features else 'off'}",
                seconds,
                format_file_size(index.config.milvus.uri),
            )
    for batch_size in (250, 1000, 10_000) if SERVER else (100, 250, 500, 1000):
        with open_temporary_index() as index:
            uri, collection = index.config.milvus.uri, f"{index.config.milvus.collection}_plain"
            client = peers.create_float_collection(uri, collection, 384, with_tags=True)
            print_row(
                f"Plain, {batch_size:,} rows an insert",
                measure_seconds(partial(insert_peer_rows, client, collection, batch_size)),
                format_file_size(uri),
            )


def time_updates(data_directory: Path) -> None:
    """Time replacing the vectors and tags of half the rows, deleting those rows, and editing one record's tags."""
    print_row("Rows", "replace half", "delete half", "edit one record's tags")
    for row_count in (20_000, 200_000):
        table, other_table = (
            pa.concat_tables(generate_blended_records(data_directory, row_count, "embedding", seed)) for seed in (0, 1)
        )
        updates = other_table.slice(0, row_count // 2).set_column(0, "id", table["id"][::2])
        with open_temporary_index() as index:
            index.ingest(table)
            edits = ([{"id": record_id, "tags": ["sky"]}] for record_id in table["id"][1:200:2].to_pylist())
            replace_seconds = measure_seconds(lambda index=index, updates=updates: index.ingest(updates))
            delete_seconds = measure_seconds(
                lambda index=index, updates=updates: index.delete(updates["id"].to_pylist())
            )
            print_row(
                f"{row_count:,}",
                replace_seconds,
                delete_seconds,
                measure_seconds(lambda index=index, edits=edits: index.ingest(next(edits)), 21),
            )


def compare_sift(data_directory: Path) -> None:
    paths = [str(path) for path in sorted((data_directory / "nuswide-photos/images").iterdir())]
    print_sift_times(f"SIFT words of {len(paths):,} photos of 240 pixels", paths)
    with tempfile.TemporaryDirectory() as directory:
        for number in range(100):  # mosaics simulate full-resolution camera images
            tiles = [Image.open(paths[16 * number + tile]).convert("RGB").resize((1000, 750)) for tile in range(16)]
            mosaic = np.vstack([np.hstack(tiles[start : start + 4]) for start in range(0, 16, 4)])
            Image.fromarray(mosaic).save(f"{directory}/{number}.jpg", quality=92)
        print_sift_times(
            "SIFT words of 100 photos of 12 megapixels", [f"{directory}/{number}.jpg" for number in range(100)]
        )


def print_sift_times(label: str, paths: list[str]) -> None:
    records = [{"id": path, "file": path} for path in paths]
    encoder, detector = train(records[:30], visual="sift"), cv2.SIFT_create(1000)

    def compute_descriptors(path: str) -> np.ndarray | None:
        image = cv2.imread(path, cv2.IMREAD_GRAYSCALE)
        if (scale := 500 / max(image.shape)) < 1:
            image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        return detector.detectAndCompute(image, None)[1]

    def compute_peer_histograms() -> list[np.ndarray]:
        cv2.setNumThreads(-1)
        return [
            np.bincount(codebook.predict(descriptors), minlength=500)
            for descriptors in map(compute_descriptors, paths)
            if descriptors is not None
        ]

    codebook = MiniBatchKMeans(500, random_state=0).fit(np.vstack([compute_descriptors(path) for path in paths[:30]]))
    cv2.setNumThreads(1)  # restore milvus-phh's setting, which the peer changes
    print_comparison(label, measure_seconds(lambda: encoder.encode(records)), measure_seconds(compute_peer_histograms))


def compare_search(data_directory: Path) -> None:
    """Compare search time with a float collection. A query is either an unseen embedding or a list of tags."""
    queries = next(generate_blended_records(data_directory, 100, "embedding", seed=1))
    for row_count in ROW_COUNTS:
        with open_temporary_index(
            encoder=train(next(generate_blended_records(data_directory, min(row_count, 50_000), "embedding"))),
            store_features=False,
        ) as index:
            float_collection = f"{index.config.milvus.collection}_floats"
            client = peers.create_float_collection(index.milvus_uri, float_collection, 384)
            for table in generate_blended_records(data_directory, row_count, "embedding"):
                peers.insert_columns(
                    client,
                    float_collection,
                    {"id": table["id"].to_pylist(), "vector": normalize(to_matrix(table, "embedding"))},
                )
            batches = (
                batch
                for table in generate_blended_records(data_directory, row_count, "embedding")
                for batch in table.to_batches()
            )
            index.ingest(pa.RecordBatchReader.from_batches(queries.schema, batches))
            if SERVER:
                for collection in (float_collection, index.info().milvus_collection):
                    wait_until_loaded(client, collection)
            print_search_times(index, client, float_collection, queries, row_count)


def wait_until_loaded(client: MilvusClient, collection: str) -> None:
    """Block until the server has sealed, indexed and loaded all rows of `collection`."""
    wait_until_indexed(client, collection)
    client.release_collection(collection)
    client.load_collection(collection)


def print_search_times(
    index: ImageIndex, client: MilvusClient, float_collection: str, queries: pa.Table, row_count: int
) -> None:
    vectors, info = normalize(to_matrix(queries, "embedding")), index.info()
    vector_cycle, tag_cycle = (
        itertools.cycle(vectors),
        itertools.cycle(tags for tags in queries["tags"].to_pylist() if tags),
    )
    code_cycle = itertools.cycle(index.encoder.encode_queries([{"embedding": vector} for vector in vectors]))
    search_options = {"limit": 10, "consistency_level": "Eventually"}
    search_phh, search_peer = (
        lambda: index.search(embedding=next(vector_cycle)),
        lambda: client.search(float_collection, [next(vector_cycle)], **search_options),
    )
    print_comparison(f"Search, {row_count:,} rows", measure_seconds(search_phh, 100), measure_seconds(search_peer, 50))
    query_batch = queries.select(["id", "embedding"])
    search_phh, search_peer = (
        lambda: list(index.search_many(query_batch)),
        lambda: client.search(float_collection, vectors, **search_options),
    )
    print_comparison(
        f"100 searches at once, {row_count:,} rows", measure_seconds(search_phh, 3), measure_seconds(search_peer, 3)
    )

    def search_codes_with_pymilvus() -> list:
        results = client.search(
            info.milvus_collection, [next(code_cycle)], output_fields=list(PUBLIC_COLUMNS), **search_options
        )
        return [hit["entity"]["metadata"] for hit in results[0]]

    print_comparison(
        f"Search, no re-ranking, {row_count:,} rows",
        measure_seconds(lambda: index.search(embedding=next(vector_cycle), rerank=False), 200),
        measure_seconds(search_codes_with_pymilvus, 200),
    )

    flags = get_collection_flags(index)
    with subprocess.Popen(
        [*COMMAND, "serve", "--port", "0", *flags],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        env=ENVIRONMENT,
    ) as server:
        connection = http.client.HTTPConnection(re.search(r"http://([^/]+)", server.stderr.readline())[1])

        def search_over_http() -> object:
            connection.request(
                "POST", "/search", json.dumps({"tags": next(tag_cycle)}), {"content-type": "application/json"}
            )
            return json.loads(connection.getresponse().read())["hits"]

        durations = (
            measure_seconds(lambda: index.search(tags=next(tag_cycle)), 200),
            measure_seconds(search_over_http, 200),
        )
        server.terminate()
    command_seconds = measure_command("search", "--tags", "sunset", *flags)[0]
    print_row(
        f"Search by tags, {row_count:,} rows: Python, HTTP, command line",
        *(f"{1000 * seconds:.1f} ms" for seconds in (*durations, command_seconds)),
    )


def measure_scaling(data_directory: Path) -> None:
    """Measure the time and peak memory of four commands on Parquet input, with the default settings."""
    print_row("Rows", "train", "encode", "ingest", "swap")
    for row_count in ROW_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            records_path, encoder_path = f"{directory}/records.parquet", f"{directory}/encoder.safetensors"
            with pq.ParquetWriter(
                records_path, next(generate_blended_records(data_directory, 1, "bow")).schema
            ) as writer:
                for table in generate_blended_records(data_directory, row_count, "bow"):
                    writer.write_table(table)
            flags = "--uri", SERVER or f"{directory}/bench.db", "--collection", f"bench_{secrets.token_hex(4)}"
            measurements = [
                measure_command("train", records_path, "--out", encoder_path),
                measure_command(
                    "encode", records_path, "--encoder", encoder_path, "--out", f"{directory}/codes.parquet"
                ),
                measure_command("ingest", records_path, "--encoder", encoder_path, *flags),
                measure_command("swap", "--bits", 128, *flags),
            ]
            print_row(f"{row_count:,}", *(f"{seconds:.1f} s, {megabytes} MB" for seconds, megabytes in measurements))


def time_startup(_: Path) -> None:
    for label, arguments in {
        "--help": [*COMMAND, "--help"],
        "import": [sys.executable, "-c", "import milvus_phh"],
    }.items():
        print_row(
            label,
            measure_seconds(lambda arguments=arguments: subprocess.run(arguments, capture_output=True, check=True), 9),
        )


if __name__ == "__main__":
    run_steps(
        __doc__,
        {
            "start": time_startup,
            "hashing": compare_hashing,
            "paper": compare_paper_training,
            "ssh": compare_sparse_pca,
            "sift": compare_sift,
            "ingest": compare_ingest,
            "changes": time_updates,
            "search": compare_search,
            "scale": measure_scaling,
        },
    )
