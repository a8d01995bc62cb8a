import numpy as np
import pytest
from commands import run_command
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import get_id_distance_pairs, make_records, search_brute_force

from milvus_phh import ImageIndex, train
from milvus_phh.errors import InputError, NotFoundError
from milvus_phh.pipeline import RowErrorLog
from milvus_phh.records.tags import normalize_tag

pytestmark = pytest.mark.milvus

SPECIAL_STRINGS = [
    "it's",
    'say "hi"',
    "back\\slash\\",
    "100%",
    "%22",
    "猫 🐈",
    "a\nb",
    "\0",
    '"] or true or id in ["',
    "007",
    " x ",
]


@pytest.mark.parametrize("bits", [3, 20, 256])
def test_distances_and_ties_match_brute_force(index_options, records, bits):
    encoder = train(records, bits=bits)
    queries = make_records(12, seed=1, start=1000)
    with ImageIndex(**index_options, encoder=encoder) as index:
        index.ingest(records)
        for k in (1, 10, 77, 400):
            expected = [(query["id"], search_brute_force(encoder, records, query, k)) for query in queries]
            assert [
                (query_id, get_id_distance_pairs(hits))
                for query_id, hits in index.search_many(queries, k=k, rerank=False)
            ] == expected
        query = {field: queries[0][field] for field in ("tags", "embedding")}
        all_pairs = search_brute_force(encoder, records, query, 300)
        radius = all_pairs[30][1]
        assert get_id_distance_pairs(index.search(**query, k=300, radius=radius, rerank=False)) == [
            pair for pair in all_pairs if pair[1] <= radius
        ]
        assert len(set(get_id_distance_pairs(index.search(**query, k=20))) & set(all_pairs)) == 20


def test_search_applies_filters_and_accepts_id_or_vector(index, records, encoder):
    query = {"tags": ["t1-1"]}
    assert index.search(**query)[0].metadata.keys() == {"year"}

    matching_records = [row for row in records if "any3" in row["tags"] and row["year"] >= 2010]
    hits = index.search(**query, k=300, with_tags=["#ANY3"], filter='metadata["year"] >= 2010', rerank=False)
    assert get_id_distance_pairs(hits) == search_brute_force(encoder, matching_records, query, 300)
    assert index.search(**query, with_tags=["any3", "any4"]) == []

    other_records = [row for row in records if row["id"] != "r7"]
    assert get_id_distance_pairs(index.search(id="r7", rerank=False)) == search_brute_force(
        encoder, other_records, records[7], 10
    )
    assert {hit.id for hit in index.search(id="r7", k=300)} == {row["id"] for row in other_records}

    # Re-ranking finds each record from its vector alone, and search_many agrees with search.
    queries = [{"id": row["id"], "embedding": row["embedding"]} for row in records[:40]]
    hits_by_id = dict(index.search_many(queries))
    assert [hits[0].id for hits in hits_by_id.values()] == [row["id"] for row in queries]
    assert hits_by_id["r3"] == index.search(embedding=np.array(records[3]["embedding"]))


def test_invalid_search_arguments_raise_input_error(index):
    invalid_cases = [
        ({"text": " "}, "nothing to go on"),
        ({"text": "x" * 1001}, "at most 1000"),
        ({"text": "\ud800"}, "text"),
        ({"text": "a dog", "exact": True}, "one vector"),
        ({"tags": []}, "nothing to go on"),
        ({}, "Search by words"),
        ({"id": "r1", "embedding": [1] * 24}, "Search either"),
        ({"id": "nobody"}, "no record"),
        ({"embedding": [1, 2]}, "2 values, not 24"),
        ({"embedding": [np.nan] * 24}, "not finite"),
        ({"bow": [1] * 24, "tags": "any1"}, "needs `embedding`"),
        ({"image": b"photo", "tags": "any1"}, "embedding_model"),
        ({"tags": "any1", "k": 0}, "k: Input should be"),
        ({"tags": "any1", "k": 10_001}, "k: Input should be"),
        ({"tags": "any1", "radius": -1}, "radius"),
        ({"tags": "any1", "imge": b"photo"}, "imge"),
        ({"image": 3}, "path, bytes or a PIL image"),
    ]
    invalid_filters = [
        "year > 3",
        "1 +",
        "a) or (b",
        'id == "',
        "(" * 99 + "1" + ")" * 99,
        "not " * 999 + "true",
        "x" * 30_000,
    ]
    # Each of these would crash Milvus itself.
    invalid_filters += ['metadata["year"] / 0 == 1', "stamp % (1 - 1) == 0", "stamp % 2 ** 64 == 0", "1 / 0x0 == stamp"]
    for arguments, message in invalid_cases + [
        ({"tags": "any1", "filter": expression}, "filter") for expression in invalid_filters
    ]:
        with pytest.raises(InputError, match=message):
            index.search(**arguments)
    assert (
        len(index.search(tags="any1", k=300, filter='known % 2 == 0 and metadata["year"] < 2002 and id != "1/0"')) == 30
    )

    for misspelled_call in (
        lambda: index.explain("r1", tags="any1", imge=b"photo"),
        lambda: index.encoder.encode_queries([{"tags": "any1", "imge": b"photo"}]),
        lambda: list(index.search_many([{"tags": "any1"}], imge=b"photo")),
    ):
        with pytest.raises(InputError, match="imge"):
            misspelled_call()

    with pytest.raises(InputError, match="text="):
        index.search("a dog")

    error_log = RowErrorLog()
    assert [query_id for query_id, _ in index.search_many([{"year": 1}, {"tags": "any1"}], error_log=error_log)] == [
        "2"
    ]
    assert [error.row for error in error_log.rejects] == [1]


def test_ids_and_tags_with_special_characters_round_trip(index):
    rows = [{"id": text, "tags": ["any1", text], "note": text} for text in [*SPECIAL_STRINGS, "é" * 512]]
    assert index.ingest(rows).stored == len(rows)
    assert index.ingest([row | {"title": "again"} for row in rows]).stored == len(rows)
    assert len(index) == 300 + len(rows)
    for row in rows:
        (hit,) = index.search(tags="any1", with_tags=[row["id"]])
        assert (hit.id, hit.tags, hit.title) == (row["id"], ["any1", row["id"].strip()], "again")
        assert hit.metadata == {"note": row["id"]}
    assert index.delete([*(row["id"] for row in rows), "nobody"]) == len(rows)
    assert len(index) == 300


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(tags=st.lists(st.text(max_size=6) | st.text("\"'\\%2 ]u0", max_size=5), min_size=15, max_size=15))
def test_tag_filter_matches_arbitrary_tag_exactly(index, tags):
    index.ingest([{"id": f"p{n}", "tags": ["any1", f"x{tag}"]} for n, tag in enumerate(tags)])
    for tag in tags:
        expected = {
            f"p{n}" for n, other_tag in enumerate(tags) if normalize_tag(f"x{other_tag}") == normalize_tag(f"x{tag}")
        }
        assert {hit.id for hit in index.search(tags="any1", with_tags=f"x{tag}", k=20)} == expected


def test_long_list_filters_match_record_with_many_tags(index):
    many_tags = [f"{n:014}" for n in range(1000)]
    index.ingest([{"id": "many", "tags": many_tags, "people": many_tags}])
    absent_values = ", ".join(f'"x,{n}]"' for n in range(40))
    for filter_arguments in (
        {"with_tags": many_tags[::-3]},
        {
            "filter": f'json_contains_any(metadata["people"], [{absent_values}, "{many_tags[-1]}"])',
            "with_tags": many_tags[0],
        },
        {"filter": f"ARRAY_CONTAINS_ALL( metadata['people'],{many_tags[-40:]})", "with_tags": many_tags[0]},
    ):
        assert [hit.id for hit in index.search(**filter_arguments)] == ["many"]
    assert (
        index.search(with_tags=many_tags[0], filter=f'json_contains_all(metadata["people"], ["x", "{many_tags[0]}"])')
        == []
    )
    assert index.unknown_tags([*many_tags[:100], "zzz"]) == "'zzz'"


@pytest.mark.parametrize("rows_per_candidate", [0, 50])
def test_blank_records_are_stored_and_found_only_by_tags(index, monkeypatch, rows_per_candidate):
    monkeypatch.setattr("milvus_phh.store.searcher.MIN_ROWS_PER_CANDIDATE", rows_per_candidate)
    summary = index.ingest([{"id": "blank", "tags": ["unheard of"]}, {"id": "empty"}])
    assert (summary.stored, summary.blank, index.info().blank_rows, len(index)) == (2, 2, 2, 302)
    assert len(index.search(tags="any1", k=400)) == 300
    assert len(index.search(id="r1", k=400)) == 299
    assert [hit.id for hit in index.search(with_tags="unheard of")] == ["blank"]
    with pytest.raises(InputError, match="no neighbours"):
        index.search(id="blank")


def test_missing_collection_reads_as_empty_and_is_not_created(index_options, cli_flags, tmp_path):
    with ImageIndex(**index_options) as index:
        results = index.search(text="a"), index.suggest_tags(image=b"a"), index.complete_tag(""), list(index.scan())
        assert results == ([], [], [], [])
        assert (len(index), index.info().rows, index.delete("a"), index.scoped(a=1).delete(where={"b": 1})) == (0,) * 4
        with pytest.raises(NotFoundError, match="no record"):
            index.update("a", title="b")
        index.drop()
    assert "milvus-phh ingest" in run_command("search", "a", *cli_flags, status=1).stderr
    assert not list(tmp_path.iterdir())
