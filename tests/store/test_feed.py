"""Examples, groups, collapsed copies and boosts, against plain Python on the search's own order."""

import json
from collections import Counter

import numpy as np
import pytest
from commands import run_command
from support import make_records

from milvus_phh import ImageIndex
from milvus_phh.errors import InputError, NotFoundError

OPTIONS = [
    {"group_by": "user", "group_size": 20},
    {"collapse_copies": True},
    {"boost": {"likes": 0.5, "taken": -0.2}},
    {"boost": {"likes": 0.3}, "group_by": "user", "group_size": 30, "collapse_copies": True},
]


@pytest.fixture
def feed(index_options):
    """One user has all the records of topic 0, and r300 to r309 are copies of r0 to r9."""
    records, rng = make_records(300, width=48), np.random.default_rng(0)
    records += [record | {"id": f"r{300 + number}"} for number, record in enumerate(records[:10])]
    for number, record in enumerate(records):
        record |= {"user": f"u{number % 5 and number % 7}", "likes": int(rng.geometric(0.02))}
        record |= {"taken": f"{rng.integers(2000, 2025)}-03-04T05:06:07", "public": number % 4 > 0}
    with ImageIndex(**index_options) as index:
        index.ingest(records)
        yield index, records


def get_ids(hits):
    return [hit.id for hit in hits]


def get_topics(hits):
    return Counter(int(hit.id[1:]) % 5 for hit in hits)


@pytest.mark.milvus
def test_pages_join_and_obey_filters(feed):
    index, records = feed
    queries = [
        {"embedding": records[0]["embedding"]},
        {"text": "t1-1"},
        {"positive": ["r10", "r15", "r11", records[16]["embedding"]], "negative": ["r12"]},
    ]
    for query, options in [(queries[2], {}), *((query, options) for query in queries for options in OPTIONS)]:
        arguments = query | options | {"where": {"public": True}}
        expected = index.search(**arguments, k=110)
        pages = [index.search(**arguments, offset=offset, k=k) for offset, k in ((0, 7), (7, 60), (67, 43))]
        assert [hit for page in pages for hit in page] == expected
        assert len(set(get_ids(expected))) == len(expected) > 60
        assert all(hit.metadata["public"] for hit in expected)


def test_examples_return_each_liked_subject_and_no_example(feed):
    index, records = feed
    assert get_topics(index.search(positive=np.array(["r11", "r16", "r21"]))) == {1: 10}
    for liked in (["r11", "r12"], ["r11", "r16", "r21", "r12", "r17"]):
        topics = get_topics(index.search(positive=liked))
        assert topics.keys() == {1, 2}
        assert min(topics.values()) >= 3
    hits = index.search(
        positive=["r11", records[16]["embedding"]], negative=np.float16([records[21]["embedding"]]), k=310
    )
    assert {record["id"] for record in records} - set(get_ids(hits)) == {"r11", "r16", "r21"}
    assert "r11" not in get_ids(index.search(text="2011", id="r11", negative="r31", k=50))


def test_tags_of_examples_move_hits(index_options):
    records = [record | {"tags": [["red"], ["blue"], ["green"]][n % 3]} for n, record in enumerate(make_records(300))]
    with ImageIndex(**index_options) as index:
        index.ingest(records)
        assert Counter(hit.tags[0] for hit in index.search(positive=["r0", "r15", "r30"]))["red"] >= 8
        index.ingest([{"id": "plain", "embedding": records[0]["embedding"]}])
        counts = [
            Counter(tag for hit in index.search(positive="plain", negative=disliked, k=15) for tag in hit.tags)["blue"]
            for disliked in ([], ["r1", "r4"])
        ]
        assert counts[1] < counts[0] / 2


@pytest.mark.parametrize("view", [None, "bow"])
def test_examples_work_without_embeddings(index_options, view):
    with ImageIndex(**index_options) as index:
        index.ingest(make_records(200, view=view))
        assert get_topics(index.search(positive=["r1", "r6", "r11"], negative=["r2"]))[1] >= 9


def test_examples_stay_within_scope(feed):
    scoped = feed[0].scoped(user="u3")
    assert {hit.metadata["user"] for hit in scoped.search(positive="r3", k=100)} == {"u3"}
    with pytest.raises(NotFoundError):
        scoped.search(positive="r3", negative="r4")


def test_group_by_keeps_first_hits_of_each_value(feed):
    index, records = feed
    query = {"embedding": records[0]["embedding"], "exact": True}
    counts = Counter()
    expected = [
        hit.id
        for hit in index.search(**query, k=310)
        if counts.update([hit.metadata["user"]]) or counts[hit.metadata["user"]] <= 2
    ]
    assert get_ids(index.search(**query, group_by="user", group_size=2, k=50)) == expected
    assert len(expected) == 14
    batch = dict(
        index.search_many(np.array([records[0]["embedding"]]), exact=True, group_by="user", group_size=2, k=50)
    )
    assert get_ids(batch["0"]) == expected


def test_collapse_copies_keeps_one_of_each_set(feed):
    index, records = feed
    hits = index.search(embedding=records[0]["embedding"], collapse_copies=True, k=310)
    assert sorted(int(hit.id[1:]) % 300 for hit in hits) == list(range(300))


def test_boost_trades_relevance_for_values(feed):
    index, records = feed

    def get_mean(name, weight):
        hits = index.search(embedding=records[1]["embedding"], boost={name: weight})
        assert get_topics(hits) == {1: 10} or abs(weight) == 1
        assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)
        return np.mean([int(str(hit.metadata[name])[:4]) for hit in hits])

    for name in ("likes", "taken"):
        assert np.all(np.diff([get_mean(name, weight) for weight in (-1, -0.3, 0, 0.3, 1)]) > 0)


def test_invalid_arguments_are_named(feed):
    for arguments, message in [
        ({"negative": ["r1"]}, "needs something to search by"),
        ({"negative": ["r1"], "text": " "}, "nothing to go on"),
        ({"positive": ["r1"] * 101}, "at most 100"),
        ({"positive": [[1.0, 2.0]]}, "has 2 values"),
        ({"positive": ["r1"], "exact": True}, "exact"),
        ({"id": "r1", "group_by": "usr"}, "Did you mean 'user'"),
        ({"id": "r1", "group_size": 2}, "requires group_by"),
        ({"id": "r1", "boost": {"likes": 2}}, "boost.likes"),
        ({"id": "r1", "boost": {"user": 0.5}}, "numbers and ISO dates"),
    ]:
        with pytest.raises(InputError, match=message):
            feed[0].search(**arguments)


def test_command_line_matches_python(feed, cli_flags):
    flags = (
        "--positive r1 --positive r2 --negative r3 --group-by user --group-size 2 --collapse-copies --boost likes=0.3"
    )
    lines = run_command("search", *cli_flags, *flags.split(), "--json").stdout.splitlines()
    options = {"group_by": "user", "group_size": 2, "collapse_copies": True, "boost": {"likes": 0.3}}
    expected = feed[0].search(positive=["r1", "r2"], negative=["r3"], **options)
    assert [json.loads(line)["id"] for line in lines] == get_ids(expected)


@pytest.mark.parametrize("bits", [None, 256])
def test_similar_records_are_not_taken_for_copies(index_options, bits):
    rng = np.random.default_rng(0)
    vectors = np.float32(np.tile(rng.standard_normal((10, 384)), (30, 1)) + 0.33 * rng.standard_normal((300, 384)))
    with ImageIndex(**index_options) as index:
        index.ingest(np.vstack([vectors, np.tile(vectors[0], (20, 1))]), bits=bits)
        assert len(index.search(embedding=vectors[0], k=320, collapse_copies=True)) == 300
        assert sorted(map(int, get_ids(index.search(positive=vectors[0].tolist(), k=320)))) == list(range(1, 300))
        assert [hits[0].id for _, hits in index.search_many(vectors[1:3].tolist())] == ["1", "2"]
        assert index.encoder.encode_queries(vectors[:2]) == index.encoder.encode_documents(list(vectors[:2]))


def test_disliked_tags_move_search_by_tags(feed):
    index, records = feed
    tag_counts = Counter(hit.tags[-1] for hit in index.search(tags="t1-0"))
    ((tag, count),) = tag_counts.most_common(1)
    disliked_ids = [record["id"] for record in records[::5] if tag in record["tags"]][:3]
    assert sum(tag in hit.tags for hit in index.search(tags="t1-0", negative=disliked_ids)) < count
