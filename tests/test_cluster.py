"""Tests against a real Dask scheduler and worker processes on the loopback interface."""

import os
import signal
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shards
from commands import run_command
from distributed import Client, LocalCluster
from support import SERVER, TOKEN, get_id_distance_pairs, make_records, search_brute_force

from milvus_phh import ImageIndex, read_collection, train
from milvus_phh.config import Config
from milvus_phh.encoding import trainer
from milvus_phh.errors import InputError, UnavailableError
from milvus_phh.store import row_codec

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def bow_records():
    return make_records(10_000, view="bow") + make_records(3, view="bow", seed=1)


@pytest.fixture
def parquet_path(bow_records):
    pq.write_table(pa.Table.from_pylist(bow_records), "records.parquet", row_group_size=3000)
    return "records.parquet"


def kill_worker_before_call(monkeypatch, module, function_name, cluster):
    """Patch the function `function_name` of `module` so that each call first kills one worker process."""
    original = getattr(module, function_name)

    def kill_worker_and_call(*arguments):
        with Client(cluster) as client:
            client.wait_for_workers(2)
            os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)
        return original(*arguments)

    monkeypatch.setattr(module, function_name, kill_worker_and_call)


def test_train_and_encode_match_local_run_after_worker_is_killed(cluster, parquet_path, monkeypatch):
    local_codes = train(parquet_path, bits=32).encode(parquet_path)
    kill_worker_before_call(monkeypatch, trainer, "_shuffle_nonblank_rows", cluster)
    with monkeypatch.context() as patch:
        patch.setattr(pq.ParquetFile, "iter_batches", None)  # the driver reads no rows
        train(parquet_path, bits=32, scheduler=cluster.scheduler_address).save("e")
    run_command(
        "encode", parquet_path, "--encoder", "e", "--out", "codes.parquet", "--scheduler", cluster.scheduler_address
    )
    codes = np.frombuffer(b"".join(pq.read_table("codes.parquet")["code"].to_pylist()), np.uint8)
    assert np.unpackbits(codes ^ local_codes.ravel()).mean() < 1e-4


def test_train_and_encode_on_images_match_local_run(cluster, image_directory):
    encoder = train(image_directory, bits=32, visual="sift", scheduler=cluster.scheduler_address)
    assert encoder.fingerprint == train(image_directory, bits=32, visual="sift").fingerprint
    encoder.save("e")
    run_command(
        "encode", image_directory, "--encoder", "e", "--out", "codes.parquet", "--scheduler", cluster.scheduler_address
    )
    assert pq.read_table("codes.parquet")["code"].to_pylist() == [
        code.tobytes() for code in encoder.encode(image_directory)
    ]


def test_train_on_s3_shards_matches_local_run(cluster, image_directory, upload, s3_settings):
    image_paths = sorted(image_directory.glob("*.jpg"))
    shards.write_hugging_face_parquet("all/a.parquet", image_paths, 25)
    shards.write_img2dataset("all/tars", image_paths)
    shards.write_coco("all", image_paths)
    np.save("all/v.npy", np.random.default_rng(0).random((100, 8)))
    bucket_url = upload("all")
    with Client(cluster) as client:
        client.wait_for_workers(2)
        client.run(lambda: os.environ.update(s3_settings))
    for source, visual in {"a.parquet": "sift", "tars": "sift", "annotations": "sift", "v.npy": None}.items():
        encoder = train(f"{bucket_url}/{source}", bits=32, visual=visual, scheduler=cluster.scheduler_address)
        assert encoder.fingerprint == train(f"all/{source}", bits=32, visual=visual).fingerprint


@pytest.mark.milvus
def test_workers_read_external_collection(cluster, index_options):
    uri, collection_name = SERVER or "external.db", f"{index_options['collection']}_external"
    shards.create_float_collection(
        uri, collection_name, [{"pk": row["id"], "vector": row["embedding"]} for row in make_records(5000)]
    )
    external_records = read_collection(collection_name, uri, token=TOKEN)
    assert train(external_records, bits=32, scheduler=cluster.scheduler_address).header.trained_rows == 5000


@pytest.mark.milvus
def test_workers_write_directly_to_server(cluster, parquet_path, bow_records, index_options, monkeypatch):
    with ImageIndex(**index_options, config=Config.load(run={"scheduler": cluster.scheduler_address})) as index:
        if not SERVER:
            with pytest.raises(InputError, match="needs a server"):
                index.ingest(parquet_path)
            return
        driver_written_tables, to_fields = [], row_codec.encode_fields
        monkeypatch.setattr(
            row_codec,
            "encode_fields",
            lambda batch, spec: driver_written_tables.append(spec.codes) or to_fields(batch, spec),
        )
        kill_worker_before_call(monkeypatch, trainer, "_shuffle_nonblank_rows", cluster)
        assert len(index.ingest(parquet_path, bits=32).repeats) == 3
        index.swap(hasher="itq")
        assert len(index) == 10_000
        assert not any(name.startswith(index_options["collection"]) for name in driver_written_tables)
        query = {"bow": bow_records[-1]["bow"]}
        assert get_id_distance_pairs(index.search(**query, k=50, rerank=False)) == search_brute_force(
            index.encoder, bow_records[3:], query, 50
        )


@pytest.mark.parametrize(
    ("lost_component", "message"), [("workers", "no workers"), ("scheduler", "Lost the connection")]
)
def test_train_raises_unavailable_error_when_cluster_is_lost(parquet_path, monkeypatch, lost_component, message):
    with LocalCluster(
        n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        original_shuffle = trainer._shuffle_nonblank_rows

        def stop_cluster_and_shuffle(*arguments):
            monkeypatch.setattr("milvus_phh.pipeline.cluster.WORKER_TIMEOUT_SECONDS", 1)
            cluster.close() if lost_component == "scheduler" else cluster.scale(0)
            while cluster.workers:
                time.sleep(0.05)
            return original_shuffle(*arguments)

        monkeypatch.setattr(trainer, "_shuffle_nonblank_rows", stop_cluster_and_shuffle)
        with pytest.raises(UnavailableError, match=message):
            train(parquet_path, bits=8, scheduler=cluster.scheduler_address)
