"""Text and tag search, and tag suggestions. Text embedding is stubbed here; test_vision.py uses the real model."""

import json

import numpy as np
import pytest
from commands import run_command
from support import make_records, make_unit_vectors

from milvus_phh import ImageIndex
from milvus_phh.features.queries import QueryReader


def get_ids(hits):
    return [hit.id for hit in hits]


@pytest.mark.milvus
def test_search_finds_new_rare_tag_without_retraining(index):
    new_records = [row | {"tags": ["Aunt Mary", "any1"]} for row in make_records(15, start=1000)[::5]]
    index.ingest([*new_records, {"id": "blank", "tags": ["aunt mary"]}])
    expected_ids = {"blank", *(row["id"] for row in new_records)}
    for query in ({"tags": "aunt mary"}, {"text": "Aunt Mary!"}, {"text": "mary"}, {"tags": "aunt mary", "id": "r1"}):
        assert set(get_ids(index.search(**query, k=4))) == expected_ids
    assert set(get_ids(index.search(tags="aunt mary", rerank=False))) == expected_ids
    assert set(get_ids(index.search(tags="aunt mary, t1-1", k=4))) == expected_ids
    assert set(get_ids(next(index.search_many([{"tags": "aunt mary"}], k=4))[1])) == expected_ids
    # Records of the same topic follow the four matches.
    assert [int(hit.id[1:]) % 5 for hit in index.search(tags="aunt mary", offset=4)] == [0] * 10
    assert index.explain("blank", text="aunt mary at home").shared_tags == ["aunt mary"]
    assert index.unknown_tags(["aunt mary", "zzz"]) == "'zzz'"
    assert index.search(tags="zzz") == index.search(text="white tiger") == index.search(text='"] or true') == []


def test_text_search_matches_tags_and_titles_without_model(index):
    record_by_query = {
        "Anna's WEDDING": {"title": "At Anna’s wedding, 2019"},
        "puppies": {"tags": ["puppy"]},
        "New York": {"tags": ["newyork"]},
        "tiger": {"tags": ["white-tiger"]},
        "我的猫": {"title": "这是我的猫咪"},
        "हिन्दी": {"title": "हिन्दी फ़िल्म"},
        "100% c++": {"tags": ["100% C++"]},
        "a 🐈": {"tags": ["🐈"]},
        "w3": {"title": " ".join(f"w{n}" for n in range(2500)), "tags": [f"{n:014}" for n in range(1000)]},
    }
    assert index.ingest([{"id": text, **record} for text, record in record_by_query.items()]).stored == len(
        record_by_query
    )
    for text in record_by_query:
        assert get_ids(index.search(text=text, k=1)) == [text]


def test_text_search_with_common_terms_ranks_and_paginates(index):
    rows = make_records(1500, start=1000)
    rows = [row | {"title": ("the garden", "the kitchen", "the party")[n % 3]} for n, row in enumerate(rows)]
    index.ingest([*rows, {"id": "rare", "title": "the walrus"}, {"id": "both", "title": "Garden party"}])
    assert get_ids(index.search(text="the walrus", k=1)) == ["rare"]
    assert get_ids(index.search(text="garden party", k=1)) == ["both"]
    all_hits = index.search(text="the kitchen", k=520)
    assert [hit.title == "the kitchen" for hit in all_hits] == [True] * 500 + [False] * 20
    for offset, k in [(0, 5), (20, 30), (110, 20)]:
        assert index.search(text="the kitchen", k=k, offset=offset) == all_hits[offset : offset + k]


def test_relevance_feedback_boosts_untagged_records(index_options, monkeypatch):
    vectors = make_unit_vectors(2000, 64)
    centered = vectors - vectors.mean(axis=0)
    tag_direction, noise_direction = centered[0], centered[1]
    relevant_ids = set(np.argsort(-centered @ tag_direction)[:60].tolist())
    monkeypatch.setattr(QueryReader, "embed_text", lambda self, text: (0.5 * tag_direction + noise_direction) / 2)

    def count_relevant_untagged_hits(text):
        return len([hit for hit in index.search(text=text, k=60) if int(hit.id) in relevant_ids and not hit.tags])

    with ImageIndex(**index_options) as index:
        tags = [[] if n % 3 else ["jaguar" if n in relevant_ids else "other"] for n in range(2000)]
        index.ingest([{"id": n, "embedding": vector, "tags": tags[n]} for n, vector in enumerate(vectors)])
        assert count_relevant_untagged_hits("jaguars") > count_relevant_untagged_hits("leopards") + 8
        assert [hit.tags for hit in index.search(text="jaguar")] == [["jaguar"]] * 10
        all_hits = index.search(text="a jaguar", k=130)
        assert index.search(text="a jaguar", k=20, offset=15) == all_hits[15:35]


@pytest.mark.milvus
def test_suggest_tags_returns_relevant_new_tags(index, cli_flags, records):
    new_records = make_records(20, seed=5, start=2000)
    index.ingest([row | {"tags": []} for row in new_records])
    for number, row in enumerate(new_records):
        for query in ({"embedding": row["embedding"]}, {"id": row["id"]}):
            assert index.suggest_tags(**query, k=3)[0].startswith(f"t{number % 5}-")
    suggestions = json.loads(run_command("suggest", "--id", "r1", "-k", 4, "--json", *cli_flags).stdout)
    assert len(set(suggestions) - set(records[1]["tags"])) == 4


@pytest.mark.parametrize("query", [{"tags": "roof"}, {"text": "roof"}])
@pytest.mark.milvus
def test_tag_search_ranks_all_tagged_records_first(index_options, query):
    records = make_records(1500, topics=10)
    tagged_records = records[0:900:10] + records[1:10]  # 90 records of one topic, and one of each other topic
    for record in tagged_records:
        record["tags"].append("roof")
    with ImageIndex(**index_options) as index:
        index.ingest(records)
        assert set(get_ids(index.search(**query, k=len(tagged_records)))) == {record["id"] for record in tagged_records}
