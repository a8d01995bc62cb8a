import json
import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy
from support import make_records, measure_topic_precision
from threadpoolctl import threadpool_limits

from milvus_phh import Encoder, read_records, train
from milvus_phh.errors import InputError
from milvus_phh.features import Vocabulary
from milvus_phh.pipeline import local
from milvus_phh.records.checks import validate_part


def test_train_is_deterministic_for_each_seed(records, encoder):
    assert train(pa.Table.from_pylist(records), bits=64).to_bytes() == encoder.to_bytes()
    assert (train(records, bits=64, seed=1).encode(records) != encoder.encode(records)).any()


@pytest.mark.parametrize("hasher", ["phh", "itq", pytest.param("rbm", marks=pytest.mark.slow)])
def test_train_is_independent_of_blas_thread_count(hasher):
    records = make_records(2000, width=200)
    encoder_files = set()
    for thread_count in (1, 2, 5):
        with threadpool_limits(thread_count, "blas"):
            encoder_files.add(train(records, hasher, bits=32).to_bytes())
    assert len(encoder_files) == 1


def test_train_ignores_labels(records, encoder):
    assert train([row | {"labels": ["other"]} for row in records], bits=64).fingerprint == encoder.fingerprint


def test_train_is_independent_of_batching_and_spilling(monkeypatch):
    table = pa.Table.from_pylist(make_records(9000, view="bow"))
    expected_codes = train(table, bits=32).encode(table)
    monkeypatch.setattr(local, "MAX_MEMORY_BYTES", 100_000)
    actual_codes = train(pa.Table.from_batches(table.to_batches(701)[::-1]), bits=32).encode(table)
    assert np.unpackbits(expected_codes ^ actual_codes).mean() < 1e-4


def test_train_ignores_empty_rows():
    records = make_records(50) + [{"id": f"empty{index}"} for index in range(30_000)]
    assert (
        train(records, bits=32).encode(records[:50]).tolist()
        == train(records[:50], bits=32).encode(records[:50]).tolist()
    )


@pytest.mark.parametrize("row_count", [1, 3, 10])
def test_encoder_trained_on_few_similar_rows_separates_new_topics(row_count):
    records = [row | {"tags": []} for row in make_records(200, width=96, topics=10)]
    assert (
        measure_topic_precision(train(records[: 10 * row_count : 10]).encode(records), records) > 0.7
    )  # chance is 0.1


def test_train_counts_all_rows_of_tables_without_ids():
    for name in "ab":
        Path(f"{name}.csv").write_text(f"tags\n{name}1\n{name}2\n")
    assert train("*.csv", bits=8).header.trained_rows == 4


def test_tag_weight_increases_if_title_contains_tag():
    source = read_records(
        [{"tags": ["Cat", "new york", "été"], "title": title} for title in ("Education in New-York, ÉTÉ", None)]
    )
    batch = validate_part(next(source.iter_parts()), source.read_options, require_ids=False)
    matrix = Vocabulary(["cat", "new york", "été"]).build_matrix(batch).toarray()
    np.testing.assert_allclose(matrix, [[0.8, 1, 1], [0.8, 0.8, 0.8]])


def test_vocabulary_keeps_most_frequent_tags():
    assert Vocabulary.from_counts(Counter(a=1, c=2, b=2, d=3), 3).terms == ["d", "b", "c"]


def test_encode_packs_most_significant_bit_first(records):
    encoder = train(records, bits=11)
    source = read_records(records)
    views = encoder.featurizer.build_views(
        validate_part(next(source.iter_parts()), source.read_options, require_ids=False)
    )
    expected_integers = (encoder.hasher.project(views) > 0) @ (2 ** np.arange(15, 4, -1))
    assert [int.from_bytes(code, "big") for code in encoder.encode_documents(records)] == expected_integers.tolist()


def test_encoder_implements_embedding_function_interface(records, encoder):
    assert encoder.dim == 64
    assert encoder.encode_queries(["t1-1, t1-2"]) == encoder.encode_documents([{"tags": ["T1-2", "t1-1"]}])
    assert encoder.encode([]).shape == (0, 8)
    with pytest.raises(InputError, match="doesn't know"):
        encoder.encode_queries(["unheard of"])
    with pytest.raises(InputError, match=r"row 2.*has 2 values, not 24"):
        encoder.encode([records[0], {"embedding": [1, 2]}])


def increment_format_version(data):
    return data.replace(b'\\"version\\":3', b'\\"version\\":4')


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "damaged"),
        (lambda data: data[: len(data) // 2], "damaged"),
        (lambda data: data[:100], "damaged"),
        (lambda data: data.replace(b"t1-1", b"t9-9"), "damaged"),
        (lambda data: b"", "not a milvus-phh encoder"),
        (lambda data: pickle.dumps({}), "not a milvus-phh encoder"),
        (lambda data: safetensors.numpy.save({"a": np.zeros(2)}), "not a milvus-phh encoder"),
        (increment_format_version, "newer"),
    ],
)
def test_load_rejects_invalid_file_with_path_in_message(encoder, corrupt, message):
    Path("bad.safetensors").write_bytes(corrupt(encoder.to_bytes()))
    with pytest.raises(InputError, match=f"bad.safetensors.*{message}"):
        Encoder.load("bad.safetensors")


def test_save_writes_standard_safetensors(encoder):
    encoder.save("e.safetensors")
    with safetensors.safe_open("e.safetensors", "numpy") as file:
        assert json.loads(file.metadata()["milvus-phh"])["fingerprint"] == encoder.fingerprint


def test_failed_save_preserves_existing_file(encoder, monkeypatch):
    Path("e").write_text("old")
    monkeypatch.setattr(Encoder, "to_bytes", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        encoder.save("e")
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("e", "old")]


def test_train_with_sift_decodes_each_image_once_and_saves_codebook(image_directory, decoded_images):
    encoder = train(image_directory, bits=32, visual="sift")
    assert sorted(decoded_images) == sorted(map(str, image_directory.glob("*.jpg")))
    encoder.save("e")
    assert (Encoder.load("e").encode(image_directory) == encoder.encode(image_directory)).all()


def test_train_with_model_fails_without_vision_extra(image_directory, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name, *_: None)
    with pytest.raises(Exception, match=r'pip install "\.\[vision\]".*--visual sift'):
        train(image_directory, visual="some/model")


def test_cca_itq_recovers_topics_under_high_variance_noise():
    rng = np.random.default_rng(0)
    records = [row | {"embedding": [*row["embedding"], *6 * rng.standard_normal(24)]} for row in make_records(1000)]
    untagged_records = [{"embedding": row["embedding"]} for row in records[:200]]
    itq_precision, cca_itq_precision = (
        measure_topic_precision(train(records, hasher, 16).encode(untagged_records), records[:200])
        for hasher in ("itq", "cca-itq")
    )
    assert itq_precision < 0.7 < 0.9 < cca_itq_precision
