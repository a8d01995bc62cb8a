"""Searching during a first ingest, and automatic retraining."""

import numpy as np
import pytest
from support import assert_index_contains, make_records, make_unit_vectors

from milvus_phh import ImageIndex, train
from milvus_phh.operations import ingest, upsert
from milvus_phh.store import start_rebuild


@pytest.mark.milvus
def test_first_ingest_is_searchable_early_and_resumes_after_interrupt(
    index_options, image_directory, monkeypatch, decoded_images
):
    monkeypatch.setattr(ingest, "BOOTSTRAP_IMAGE_COUNT", 8)
    monkeypatch.setattr(upsert, "IMAGES_PER_WRITE", 8)
    put_records, row_counts = upsert.put_records, []

    def interrupt_third_write(*arguments):
        row_counts.append(len(index))
        if len(row_counts) == 3:
            raise KeyboardInterrupt
        return put_records(*arguments)

    monkeypatch.setattr(upsert, "put_records", interrupt_third_write)
    with ImageIndex(**index_options) as index:
        with pytest.raises(KeyboardInterrupt):
            index.ingest(image_directory, visual="sift")
        assert row_counts[1] == 8 < len(index) < 60
        assert index.search(image=image_directory / "003.jpg")[0].id == "003.jpg"
        assert index.ingest(image_directory).unchanged == row_counts[2]
        assert len(decoded_images) == 60 + 1  # the query image is decoded too
        assert not index.info().can_roll_back
        assert index.encoder.fingerprint == train(image_directory, visual="sift").fingerprint


def ingest_and_get_trained_rows(index_options, records, **settings):
    """Ingest `records`, reopen the collection, and return the number of rows that its encoder was trained on."""
    with ImageIndex(**index_options, **settings) as index:
        index.ingest(records)
    with ImageIndex(**index_options) as index:
        return index.info().trained_rows


def test_retraining_runs_when_size_doubles_and_keeps_rollback(index_options):
    records = make_records(100)
    assert [ingest_and_get_trained_rows(index_options, records[:row_count]) for row_count in (1, 10, 20, 39)] == [
        1,
        1,
        20,
        20,
    ]
    with ImageIndex(**index_options) as index:
        index.swap(hasher="lsh")
    assert ingest_and_get_trained_rows(index_options, records) == 100
    with ImageIndex(**index_options) as index:
        assert index.encoder.fingerprint == train(records, "lsh").fingerprint
        index.swap(rollback=True)
        assert index.info().hasher == "phh"
        assert_index_contains(index, records)


@pytest.mark.milvus
def test_retraining_runs_when_tags_drift(index_options, records):
    ingest_and_get_trained_rows(index_options, records)
    ingest_and_get_trained_rows(index_options, [row | {"tags": ["new"]} for row in records[:100]])
    with ImageIndex(**index_options) as index:
        assert "new" in index.encoder.header.vocabulary


def test_explicit_encoder_or_setting_disables_retraining_persistently(index_options, records):
    assert ingest_and_get_trained_rows(index_options, records[:10], encoder=train(records[:10])) == 10
    assert ingest_and_get_trained_rows(index_options, records[:50]) == 10
    assert ingest_and_get_trained_rows(index_options, records[:51], retrain=True) == 51
    ImageIndex(**index_options, retrain=False).close()
    assert ingest_and_get_trained_rows(index_options, records) == 51


@pytest.mark.parametrize("visual_field", ["embedding", "file"])
def test_ingest_adds_visual_input_to_tags_only_collection(index_options, records, image_directory, visual_field):
    later_records = (
        records[:9]
        if visual_field == "embedding"
        else [{"id": f"r{n}", "file": image_directory / f"00{n}.jpg"} for n in range(9)]
    )
    with ImageIndex(**index_options) as index:
        index.ingest([{"id": "first", "tags": "note"}])
        index.ingest(later_records, **{"visual": "sift"} if visual_field == "file" else {})
        assert index.search(**{visual_field.replace("file", "image"): later_records[4][visual_field]})[0].id == "r4"
        assert index.search(tags="note")[0].id == "first"


@pytest.mark.milvus
def test_retraining_is_skipped_during_swap(index_options, records):
    ingest_and_get_trained_rows(index_options, records[:10])
    with ImageIndex(**index_options) as index, start_rebuild(index._store) as rebuild:
        assert ingest_and_get_trained_rows(index_options, records[:100]) == 10
        rebuild.require_current_epoch(index._store.get_state("strong"))


def make_vector_records(vectors, prefix):
    return [{"id": f"{prefix}{number}", "embedding": vector} for number, vector in enumerate(vectors)]


BASE_RECORDS = make_vector_records(make_unit_vectors(1000, 64), "base")
DRIFTED_RECORDS = make_vector_records(-make_unit_vectors(400, 64, seed=1), "drifted")


@pytest.mark.parametrize("bits", [None, 256])
def test_ingest_retrains_only_when_vectors_drift(index_options, bits):
    with ImageIndex(**index_options) as index:
        index.ingest(BASE_RECORDS, bits=bits)
    assert (
        ingest_and_get_trained_rows(index_options, make_vector_records(make_unit_vectors(300, 64, seed=2), "more"))
        == 1000
    )
    assert ingest_and_get_trained_rows(index_options, DRIFTED_RECORDS) == 1700
    with ImageIndex(**index_options) as index:
        assert index.info().advice is None


@pytest.mark.milvus
def test_pinned_collection_reports_vector_drift(index_options, caplog):
    with ImageIndex(**index_options, retrain=False) as index:
        index.ingest(BASE_RECORDS)
        assert (index.info().advice, caplog.text) == (None, "")
        index.ingest(DRIFTED_RECORDS)
        assert "vectors differ" in index.info().advice
        assert "vectors differ" in caplog.text
        results = dict(index.search_many(DRIFTED_RECORDS[:20]))
        assert [hits[0].id for hits in results.values()] == list(results)


@pytest.mark.parametrize("bits", [None, 256])
def test_training_on_repeated_vectors_keeps_later_records_searchable(index_options, bits):
    rng = np.random.default_rng(0)
    repeated_records = make_vector_records(np.tile(rng.standard_normal((20, 384)), (105, 1)), "repeated")
    later_records = make_vector_records(rng.standard_normal((500, 384)), "later")
    with ImageIndex(**index_options, encoder=train(repeated_records, bits=bits)) as index:
        index.ingest(repeated_records + later_records)
        results = dict(index.search_many(later_records[:20]))
        assert [hits[0].id for hits in results.values()] == list(results)


def test_swap_keeps_chosen_bits(index_options, records):
    with ImageIndex(**index_options) as index:
        index.ingest(records, bits=256)
        assert not index.swap().switched
