"""Scores, pagination and exact search, compared with cosines from NumPy."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from commands import run_command
from sklearn.preprocessing import normalize
from support import get_id_distance_pairs, make_records, make_unit_vectors

from milvus_phh import ImageIndex, train
from milvus_phh.errors import InputError
from milvus_phh.store import Searcher

VECTORS, QUERIES = make_unit_vectors(3000, 128), make_unit_vectors(20, 128, seed=1)
ROWS = [{"id": number, "embedding": 3 * vector} for number, vector in enumerate(VECTORS)]


def get_row_numbers(hits):
    return [int(hit.id) for hit in hits]


def measure_recall(index, queries, **options):
    """Return the mean recall@10 of `queries` on an index of ROWS."""
    results = [get_row_numbers(index.search(embedding=query, **options)) for query in queries]
    return np.mean(
        [
            np.isin(np.argsort(-VECTORS @ query)[:10], row_numbers)
            for query, row_numbers in zip(queries, results, strict=True)
        ]
    )


@pytest.mark.milvus
def test_default_search_approximates_cosines_and_reports_recall(index_options, cli_flags):
    mean_vector = VECTORS.mean(axis=0)
    text_queries = QUERIES - 1.2 * mean_vector  # like text embeddings, these are far from all image vectors
    with ImageIndex(**index_options) as index:
        index.ingest(ROWS)
        assert measure_recall(index, QUERIES, rerank=False) < 0.8
        assert min(measure_recall(index, QUERIES), measure_recall(index, text_queries)) > 0.93
        for hit in index.search(embedding=QUERIES[0]):
            assert hit.score == pytest.approx(VECTORS[int(hit.id)] @ QUERIES[0], abs=0.01)
        info = index.info(recall=True)
        assert info.search_bytes < info.held_bytes < info.float_bytes == 512
        assert 0.93 < info.recall.default < info.recall.exact == 1
    rows = json.loads(run_command("evaluate", "--json", *cli_flags).stdout)
    assert [row["order"] for row in rows[:4]] == ["default", "exact", "floats", "candidate_count=24"]
    assert rows[3]["recall@10"] < rows[0]["recall@10"] <= rows[-1]["recall@10"]


def test_default_order_follows_cosines_across_tiers(index_options):
    """Scores are clamped so that they never rise with the rank. Only independent cosines can check the order."""
    expected_orders = np.argsort(-QUERIES @ VECTORS.T)
    with ImageIndex(**index_options) as index:
        index.ingest(ROWS)
        orders = [get_row_numbers(index.search(embedding=query, k=700)) for query in QUERIES]
    for k in (10, 30, 100, 300, 700):
        pairs = zip(expected_orders, orders, strict=True)
        assert np.mean([np.isin(expected[:k], order[:k]) for expected, order in pairs]) > 0.9, f"recall at k={k}"


@pytest.mark.parametrize("hasher", ["phh", "lsh"])
@pytest.mark.milvus
def test_exact_search_returns_cosines(index_options, hasher):
    with ImageIndex(**index_options) as index:
        index.ingest([*ROWS[:1000], {"id": "bare", "tags": "a"}], hasher=hasher)
        for query, vector, skipped_count in [
            ({"embedding": 7 * QUERIES[0]}, QUERIES[0], 0),
            ({"id": 5}, VECTORS[5], 1),
        ]:
            hits, cosines = index.search(**query, k=30, exact=True), VECTORS[:1000] @ vector
            assert get_row_numbers(hits) == np.argsort(-cosines)[skipped_count:][:30].tolist()
            np.testing.assert_allclose([hit.score for hit in hits], cosines[get_row_numbers(hits)], atol=1e-5)
        for query in ({"tags": "a"}, {"id": "bare"}):
            with pytest.raises(InputError, match="no photo or vector"):
                index.search(**query, exact=True)


@pytest.mark.milvus
def test_exact_search_requires_stored_vectors(index_options):
    with ImageIndex(**index_options, store_features=False) as index:
        index.ingest(ROWS[:20])
        with pytest.raises(InputError, match="store_features"):
            index.search(id=1, exact=True)
        assert index.info(recall=True).recall is None


@pytest.mark.milvus
def test_pages_of_any_size_match_full_result(index_options):
    records = make_records(2500)
    queries = [{"tags": "t1-1"}, {"id": "r3"}, {"embedding": records[8]["embedding"], "tags": "any1"}]
    with ImageIndex(**index_options) as index:
        index.ingest(records)
        for query in [*queries, {"id": "r3", "exact": True}, {"id": "r3", "rerank": False}]:
            all_hits = index.search(**query, k=700)
            assert len({hit.id for hit in all_hits}) == 700
            for offset, k in [(0, 1), (0, 24), (24, 24), (17, 100), (119, 2), (590, 50)]:
                assert index.search(**query, k=k, offset=offset) == all_hits[offset : offset + k]
            min_score = all_hits[40].score
            expected = [hit for hit in all_hits if hit.score >= min_score]
            assert index.search(**query, k=700, min_score=min_score) == expected
        assert index.search(id="r3", offset=2499) == []
        with pytest.raises(InputError, match="at most 10,000"):
            index.search(id="r3", offset=9995)


@pytest.mark.milvus
def test_exact_order_matches_cosines_across_tiers(index_options):
    records = make_records(2500)
    vectors = normalize([record["embedding"] for record in records])
    cosines = vectors @ vectors[3]
    with ImageIndex(**index_options) as index:
        index.ingest(records)
        row_numbers = [int(hit.id.removeprefix("r")) for hit in index.search(id="r3", exact=True, k=700)]
    # Cosines are compared instead of ids, because float32 rounding may reorder near ties.
    np.testing.assert_allclose(cosines[row_numbers], np.sort(np.delete(cosines, 3))[::-1][:700], atol=1e-5)


@pytest.mark.milvus
def test_tags_raise_vector_search_precision_above_exact_search(index_options):
    rng, records = np.random.default_rng(0), make_records(1100)
    vectors = np.array([row["embedding"] for row in records]) + 2 * rng.standard_normal((1100, 24))
    with ImageIndex(**index_options) as index:
        index.ingest([row | {"embedding": vector} for row, vector in zip(records[:1000], vectors, strict=False)])

        def measure_precision(**options):
            hits_by_number = {n: index.search(embedding=vectors[n], **options) for n in range(1000, 1100)}
            return np.mean([int(hit.id[1:]) % 5 == n % 5 for n, hits in hits_by_number.items() for hit in hits])

        assert measure_precision() > measure_precision(exact=True) + 0.02


@pytest.mark.milvus
def test_exact_scores_are_cosines_across_tiers(index_options):
    vectors = normalize(np.random.default_rng(0).standard_normal((1501, 384)))
    with ImageIndex(**index_options) as index:
        index.ingest([{"id": number, "embedding": vector} for number, vector in enumerate(vectors[:1500])])
        hits = index.search(embedding=vectors[1500], exact=True, k=60, candidate_count=20)
        min_score = hits[9].score + 1e-6
        filtered = index.search(embedding=vectors[1500], exact=True, k=60, candidate_count=20, min_score=min_score)
    assert filtered == [hit for hit in hits if hit.score >= min_score]
    cosines = vectors[get_row_numbers(hits)] @ vectors[1500]
    assert (np.diff(cosines) > 0).any()  # a later tier found what an earlier one missed
    np.testing.assert_allclose([hit.score for hit in hits], cosines, atol=1e-5)


def test_larger_candidate_count_raises_recall(index_options, cli_flags):
    with ImageIndex(**index_options) as index:
        index.ingest(ROWS)
        assert measure_recall(index, QUERIES, candidate_count=20) + 0.1 < measure_recall(
            index, QUERIES, candidate_count=500
        )
        expected = [hit.id for hit in index.search(id=1, candidate_count=20)]
        assert expected != [hit.id for hit in index.search(id=1, candidate_count=500)]
        with pytest.raises(InputError, match="candidate_count"):
            index.search(id=1, candidate_count=14_001)
    lines = run_command("search", "--id", 1, "--candidate-count", 20, "--json", *cli_flags).stdout.splitlines()
    assert [json.loads(line)["id"] for line in lines] == expected


def test_default_candidates_expand_when_distances_are_indistinct(index_options):
    vectors = normalize(np.random.default_rng(0).standard_normal((1520, 384)))
    expected = np.argsort(-vectors[1500:] @ vectors[:1500].T)[:, :10]
    with ImageIndex(**index_options) as index:
        index.ingest([{"id": number, "embedding": vector} for number, vector in enumerate(vectors[:1500])])

        def compute_recall(**options):
            results = index.search_many(vectors[1500:], **options)
            return np.mean([np.isin(expected[int(row)], get_row_numbers(hits)) for row, hits in results])

        assert compute_recall(candidate_count=32) < 0.7 < 0.85 < compute_recall()


def test_search_many_takes_matrix(index, records):
    matrix = np.array([record["embedding"] for record in records[:70]], np.float16)
    expected = [(str(row), index.search(embedding=vector)) for row, vector in enumerate(matrix)]
    results = list(index.search_many(matrix))
    assert [(row, get_id_distance_pairs(hits)) for row, hits in results] == [
        (row, get_id_distance_pairs(hits)) for row, hits in expected
    ]
    assert list(index.search_many(matrix[:0])) == []
    for invalid in (matrix[0], matrix.astype(str)):
        with pytest.raises(InputError, match=r"shape \(n, d\)"):
            list(index.search_many(invalid))


@pytest.mark.parametrize("rerank", [True, False])
@pytest.mark.milvus
def test_pages_match_full_result_with_thousands_of_ties(index_options, rerank):
    with ImageIndex(**index_options) as index:
        index.ingest([{"id": number, "tags": ["cat" if number % 8 else "dog"]} for number in range(6000)])
        pages = [index.search(tags="cat", k=60, offset=offset, rerank=rerank) for offset in range(0, 300, 60)]
        hits = [hit for page in pages for hit in page]
        assert hits == index.search(tags="cat", k=300, rerank=rerank)
        assert len({hit.id for hit in hits}) == 300


@pytest.mark.parametrize("bits", [None, 128])
def test_equal_tags_do_not_give_equal_scores(index_options, bits):
    records = [record | {"tags": [record["labels"][0]]} for record in make_records(300)]
    with ImageIndex(**index_options) as index:
        index.ingest(records, bits=bits)
        for record_id, hits in index.search_many(records[:20], k=2):
            assert hits[0].id == record_id
            assert hits[0].score > hits[1].score


@pytest.mark.parametrize("change", ["delete", "hide"])
def test_record_changed_between_requests_is_not_returned(index, records, monkeypatch, change):
    query = {"embedding": records[0]["embedding"], "where": {"year": {"<": 2100}}, "candidate_count": 1000}
    expected, fetch_records = index.search(**query, k=11)[1:], Searcher.fetch_records

    def change_then_fetch(*arguments):
        monkeypatch.setattr(Searcher, "fetch_records", fetch_records)
        index.delete("r0") if change == "delete" else index.update("r0", metadata={"year": 2200})
        return fetch_records(*arguments)

    monkeypatch.setattr(Searcher, "fetch_records", change_then_fetch)
    assert index.search(**query) == expected


def test_search_reads_records_from_payload_unless_long(index_options, records, monkeypatch):
    short_record = {
        "id": 'a"\\é\n',
        "title": "猫 '",
        "tags": ['A"b', "%"],
        "file": "s3://b/c.jpg",
        "size": [1, {"x": 2.5}],
    }
    long_record = {"id": "long", "note": "é" * 800}
    vectors = [{"embedding": record["embedding"]} for record in make_records(2, seed=1)]
    with ImageIndex(**index_options) as index:
        index.ingest([*records, short_record | vectors[0], long_record | vectors[1]])
        expected = [index.get(record["id"]) for record in (short_record, long_record)]
        queried_keys, query_records = [], Searcher._query_records
        monkeypatch.setattr(
            Searcher, "_query_records", lambda self, keys: queried_keys.extend(keys) or query_records(self, keys)
        )
        for vector, expected_hit, expected_key_count in zip(vectors, expected, (0, 1), strict=True):
            (hit,) = index.search(**vector, k=1)
            assert replace(hit, distance=0, score=1) == expected_hit
            assert len(queried_keys) == expected_key_count


def test_concurrent_searches_get_their_own_hits(index, records):
    def search_by_number(number):
        scoped = index.scoped(year=2000 + number % 2) if number % 3 else index
        return get_id_distance_pairs(scoped.search(embedding=records[number]["embedding"], k=3 + number % 5 // 4))

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(search_by_number, range(120))) == list(map(search_by_number, range(120)))


@pytest.mark.slow
@pytest.mark.milvus
def test_search_with_large_metadata_succeeds(index_options):
    with ImageIndex(**index_options) as index:
        index.ingest([row | {"note": "x" * 59_000} for row in ROWS[:1300]])
        for options in ({"k": 1, "exact": True}, {"k": 1200}):
            hits = index.search(embedding=VECTORS[0], **options)
            assert (hits[0].id, len(hits), len(hits[-1].metadata["note"])) == ("0", options["k"], 59_000)


@pytest.mark.milvus
def test_exact_search_fills_page_when_nearest_codes_have_no_vector(index_options):
    records = make_records(300)
    tags_only_records = [{"id": f"t{number}", "tags": records[0]["tags"]} for number in range(1100)]
    with ImageIndex(**index_options, encoder=train(records, bits=32)) as index:
        index.ingest(records + tags_only_records)
        query = {"embedding": records[0]["embedding"], "exact": True}
        hits = index.search(**query, k=120)
        assert len(hits) == 120
        assert index.search(**query, k=20, offset=100) == hits[100:]
