"""The default hasher, on each combination of views."""

import faiss
import numpy as np
import pytest
from scipy import sparse
from support import compute_hamming_distances, make_records, measure_topic_precision

from milvus_phh import train
from milvus_phh.hashers import PHH
from milvus_phh.hashers.reliability import estimate_view_weights


def drop_field(records, field, step=1):
    """Return `records` with `field` removed from those whose index is a multiple of `step`."""
    return [
        {key: value for key, value in row.items() if key != field or index % step} for index, row in enumerate(records)
    ]


@pytest.mark.parametrize(
    "records",
    [
        make_records(300, view=None),
        drop_field(make_records(300), "tags"),
        drop_field(make_records(300, view="bow"), "tags"),
        drop_field(make_records(300), "tags", 2),
        drop_field(make_records(300), "embedding", 2),
        make_records(30, topics=2),
        make_records(300, width=2000),
    ],
    ids=["tags", "embeddings", "bow", "half without tags", "half without embedding", "30 rows", "2000 dimensions"],
)
def test_codes_preserve_topics_for_each_view_combination(records):
    assert measure_topic_precision(train(records, bits=32).encode(records), records) > 0.9


@pytest.mark.parametrize("row_count", [1, 2, 3, 7])
@pytest.mark.parametrize("view", ["embedding", "bow", None])
def test_train_on_few_rows_gives_distinct_codes(row_count, view):
    records = make_records(row_count, view=view)
    assert len(np.unique(train(records).encode(records), axis=0)) == row_count


@pytest.mark.parametrize("missing_view", ["tags", "embedding"])
def test_single_view_query_matches_records_with_both_views(records, encoder, missing_view):
    stored_codes, query_codes = (
        encoder.encode(records),
        encoder.encode(drop_field(make_records(50, seed=1), missing_view)),
    )
    assert (
        np.mean(
            [
                compute_hamming_distances(code, stored_codes).argmin() % 5 == index % 5
                for index, code in enumerate(query_codes)
            ]
        )
        > 0.95
    )


def test_encode_treats_frequencies_as_counts():
    records = make_records(200, view="bow")
    frequency_records = [row | {"bow": np.divide(row["bow"], sum(row["bow"]))} for row in records]
    encoder = train(records, bits=64)
    assert np.unpackbits(encoder.encode(records) ^ encoder.encode(frequency_records)).mean() < 0.001


def test_learn_weights_suppresses_noise_view():
    rng = np.random.default_rng(0)
    records = make_records(2000, width=64, topics=40)
    noisy_records = [row | {"tags": [f"noise{number}" for number in rng.choice(60, 2)]} for row in records]
    learned_weight_codes, fixed_weight_codes = (
        train(noisy_records, bits=16, learn_weights=enabled).encode(noisy_records) for enabled in (True, False)
    )
    untagged_codes = train(drop_field(records, "tags"), bits=16).encode(drop_field(records, "tags"))
    assert (
        measure_topic_precision(learned_weight_codes, records) > measure_topic_precision(untagged_codes, records) - 0.02
    )
    assert measure_topic_precision(learned_weight_codes, records) > measure_topic_precision(fixed_weight_codes, records)


def test_estimate_view_weights_keeps_single_tag_correlated_with_embedding():
    embeddings = np.array([row["embedding"] for row in make_records(2000)], np.float32)
    tags = sparse.csr_array(np.eye(5, dtype=np.float32)[np.arange(2000) % 5])
    assert estimate_view_weights({"embedding": embeddings, "tags": tags}) == {"embedding": 1, "tags": 1}


def test_short_codes_exceed_faiss_itq_precision():
    records = make_records(2000, width=32, topics=100)
    points = np.array([row["embedding"] for row in records], np.float32)
    itq = faiss.ITQTransform(32, 16, True)
    itq.train(points)
    phh_codes, itq_codes = (
        np.packbits(bits, axis=1) for bits in (PHH(16).fit_transform(points), itq.apply(points) > 0)
    )
    assert measure_topic_precision(phh_codes, records) > measure_topic_precision(itq_codes, records) + 0.05
