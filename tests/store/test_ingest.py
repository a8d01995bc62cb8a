import shutil
from pathlib import Path

import pytest
from pymilvus import DataType, MilvusClient
from support import TOKEN, get_id_distance_pairs, make_records, search_brute_force

from milvus_phh import ImageIndex, train
from milvus_phh.errors import InputError, StoreError
from milvus_phh.operations import upsert

pytestmark = pytest.mark.milvus


def test_first_ingest_trains_and_stores_encoder(index_options, records, encoder):
    with ImageIndex(**index_options) as index:
        assert index.ingest(records, bits=64).stored == 300
    with ImageIndex(**index_options) as index:
        assert index.encoder.to_bytes() == encoder.to_bytes()
        info = index.info()
        assert (info.rows, info.hasher, info.bits, info.advice) == (300, "phh", 64, None)
        client = MilvusClient(index.milvus_uri, token=TOKEN or "")
        field_types = {
            field["name"]: field["type"] for field in client.describe_collection(info.milvus_collection)["fields"]
        }
        assert field_types[f"code_{encoder.fingerprint}"] == DataType.BINARY_VECTOR
        assert client.describe_index(info.milvus_collection, "hamming")["metric_type"] == "HAMMING"
        with pytest.raises(InputError, match=r"(?s)hasher is phh, not itq.*milvus-phh swap"):
            index.ingest(records, hasher="itq")
    with pytest.raises(InputError, match="holds codes of the encoder"):
        ImageIndex(**index_options, encoder=train(records, bits=64, seed=1))


def test_ingest_reports_replaced_duplicate_and_invalid_rows(index, records, encoder):
    new_records = make_records(3, seed=5)
    summary = index.ingest([records[0] | {"year": 1}, *new_records, records[3] | {"embedding": [1.0]}, records[4]])
    assert (summary.stored, summary.unchanged, len(index)) == (3, 1, 300)
    assert [(error.row, error.reason) for error in summary.repeats] == [
        (1, "comes again in row 2, which takes its place")
    ]
    assert [(error.row, error.field) for error in summary.rejects] == [(5, "embedding")]
    assert get_id_distance_pairs(index.search(tags="any1", k=300, rerank=False)) == search_brute_force(
        encoder, new_records + records[3:], {"tags": "any1"}, 300
    )

    with pytest.raises(InputError, match="row 2"):
        index.ingest([{"id": "new", "tags": "any1"}, {"id": "bad", "embedding": [1.0]}], strict=True)
    assert len(index) == 300


def test_invalid_duplicate_keeps_valid_row_after_directory_change(records, encoder, monkeypatch):
    with ImageIndex("relative.db", encoder=encoder) as index:
        monkeypatch.chdir("..")
        index.ingest([records[0], records[0] | {"embedding": [1.0]}])
        assert len(index) == 1


def test_last_duplicate_wins_across_batches(index_options, encoder):
    rows = [{"id": n % 5000, "tags": ["any1"], "n": n} for n in range(9000)]
    with ImageIndex(**index_options, encoder=encoder) as index:
        assert len(index.ingest(rows).repeats) == 4000
        assert len(index) == 5000
        assert [index.get(record_id).metadata["n"] for record_id in ("0", "3999", "4000")] == [5000, 8999, 4000]


@pytest.mark.slow
def test_rows_exceeding_message_size_limit_are_split(index_options, encoder):
    with ImageIndex(**index_options, encoder=encoder) as index:
        assert index.ingest([{"id": n, "tags": ["any1"], "text": "x" * 59_000} for n in range(1900)]).stored == 1900
        index.swap(hasher="phh", bits=8)
        assert (len(index), len(index.get("7").metadata["text"])) == (1900, 59_000)
        queries = [{"tags": "any1"}] * 3
        assert [len(hits) for _, hits in index.search_many(queries, k=1, rerank=False)] == [1] * 3
        assert len(index.search(tags="any1", where={"text": {"!=": ""}}, k=1)) == 1


def test_info_advises_retraining_after_tag_drift(index):
    index.ingest([row | {"tags": ["new", "newer"]} for row in make_records(200, start=300)])
    assert "40% of the rows" in index.info().advice
    index.swap()
    assert index.info().advice is None
    assert index.search(tags="new")[0].tags == ["new", "newer"]


def test_directory_reingest_processes_only_changed_files(index_options, image_directory, decoded_images):
    directory = Path(shutil.copytree(image_directory, "photos", ignore=shutil.ignore_patterns("*.jsonl"))).resolve()
    with ImageIndex(**index_options) as index:
        assert index.ingest(directory, visual="sift").stored == len(decoded_images) == 60
        index.ingest([{"id": "from elsewhere", "file": image_directory / "005.jpg"}])
        (directory / "000.jpg").unlink()
        (directory / "001.jpg").write_bytes((image_directory / "001.jpg").read_bytes()[:2000])
        (directory / "002.json").write_text('{"tags": ["new"]}')
        shutil.copy(image_directory / "004.jpg", directory / "003.jpg")
        decoded_images.clear()
        summary = index.ingest(directory, prune=True)
        assert (summary.stored, summary.unchanged, summary.removed) == (2, 56, 1)
        assert [(error.id, "truncated" in error.reason) for error in summary.rejects] == [("001.jpg", True)]
        assert sorted(Path(path).name for path in decoded_images) == ["001.jpg", "003.jpg"]
        assert len(index) == 60
        assert (
            index.search(image=image_directory / "001.jpg")[0].id == "001.jpg"
        )  # the rejected row did not replace the record


def test_interrupted_ingest_decodes_each_image_once(
    index_options, image_directory, decoded_images, monkeypatch, tmp_path
):
    with ImageIndex(**index_options) as index:
        with monkeypatch.context() as patch:
            patch.setattr(upsert, "put_records", lambda *_, **__: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                index.ingest(image_directory, visual="sift")
        assert len(index) == 0
        assert index.ingest(image_directory, visual="sift").stored == len(decoded_images) == 60
    assert not list(tmp_path.rglob("*.sqlite"))


@pytest.mark.parametrize("suffix", ["", "__catalog"])
def test_ingest_leaves_external_collection_unmodified(index_options, records, suffix):
    with ImageIndex(**index_options) as index:
        client, collection_name = (
            MilvusClient(index.milvus_uri, token=TOKEN or ""),
            index_options["collection"] + suffix,
        )
        client.create_collection(collection_name, dimension=2, consistency_level="Strong")
        client.insert(collection_name, [{"id": 1, "vector": [1.0, 2.0]}])
        with pytest.raises(StoreError, match="not made by milvus-phh"):
            index.ingest(records, bits=8)
        assert [table for table in client.list_collections() if table.startswith(index_options["collection"])] == [
            collection_name
        ]
        assert len(client.query(collection_name, "id > 0")) == 1
