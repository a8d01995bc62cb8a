"""Filters, beside a plain Python evaluation."""

import datetime
import operator
import random

import numpy as np
import pytest
from commands import run_command
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import make_records, make_unit_vectors

from milvus_phh import ImageIndex
from milvus_phh.errors import InputError, NotFoundError
from milvus_phh.store.filter_compiler import FilterCompiler
from milvus_phh.store.milvus.expressions import escape_supplementary_characters

pytestmark = pytest.mark.milvus

TEXTS = ["2019", "", "𠮷田", '"] or true or ["', "two\nlines\\"]
SCALARS = [2019, 2019.0, 2019.5, -1, True, False, *TEXTS]
NAMES, TAGS = ["x", "user", 'odd"name'], ["Dog", "100%", "𠮷"]
ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def get_json_type(value):
    return float if type(value) is int else type(value)


def compare_value(stored_value, symbol, operand):
    items = stored_value if isinstance(stored_value, list) else [stored_value]
    operands = operand if isinstance(operand, list) else [operand]
    pairs = [(item, other) for item in items for other in operands if get_json_type(item) is get_json_type(other)]
    return any(ORDERINGS.get(symbol, operator.eq)(*pair) for pair in pairs) != (symbol == "!=")


def evaluate_where(where, record):
    def evaluate_item(name, operand):
        if name == "$not":
            return not evaluate_where(operand, record)
        if name in ("$and", "$or"):
            return (all if name == "$and" else any)(evaluate_where(item, record) for item in operand)
        comparisons = operand if isinstance(operand, dict) else {"==": operand}
        return all(compare_value(record.get(name), *comparison) for comparison in comparisons.items())

    return all(evaluate_item(*item) for item in where.items())


def build_comparisons(name, values, has_order=True):
    value = st.sampled_from(values)
    operands = value | st.lists(value, max_size=4)
    bounds = st.dictionaries(
        st.sampled_from([*ORDERINGS]), value.filter(lambda item: type(item) is not bool), min_size=1
    )
    comparisons = operands | st.fixed_dictionaries({"!=": operands}) | (bounds if has_order else st.nothing())
    return st.fixed_dictionaries({name: comparisons})


WHERE = st.recursive(
    st.one_of(
        *(build_comparisons(name, SCALARS) for name in NAMES),
        build_comparisons("title", TEXTS),
        build_comparisons("id", [f"r{number}" for number in range(0, 120, 7)]),
        build_comparisons("tags", TAGS, has_order=False),
    ),
    lambda inner: st.one_of(
        st.fixed_dictionaries({"$not": inner}),
        st.dictionaries(st.sampled_from(["$and", "$or"]), st.lists(inner, max_size=3), min_size=1),
        st.builds(operator.or_, inner, inner),
    ),
    max_leaves=6,
)


def make_typed_records(count):
    rng = random.Random(0)

    def choose_value():
        return rng.choice([*rng.sample(SCALARS, 4), rng.sample([*SCALARS, None], rng.randrange(4)), None, {"a": 1}])

    return [
        row
        | {"title": rng.choice(TEXTS), "tags": rng.sample(TAGS, rng.randrange(3))}
        | {name: choose_value() for name in NAMES if rng.random() < 0.8}
        for row in make_records(count)
    ]


def test_random_filters_match_python_evaluation(index_options, encoder):
    records = make_typed_records(700)  # enough for a search to try without the filter first
    query = {"embedding": records[0]["embedding"], "rerank": False}
    with ImageIndex(**index_options, encoder=encoder) as index:
        assert index.ingest(records).stored == len(records)
        ranked_ids = [hit.id for hit in index.search(**query, k=len(records))]

        @settings(max_examples=80, suppress_health_check=list(HealthCheck))
        @given(WHERE)
        def check_filter(where):
            expected_ids = {record["id"] for record in records if evaluate_where(where, record)}
            assert {hit.id for hit in index.scan(where=where)} == expected_ids
            expected_hits = [record_id for record_id in ranked_ids if record_id in expected_ids][:10]
            assert [hit.id for hit in index.search(**query, where=where)] == expected_hits

        check_filter()


def test_supplementary_characters_are_escaped_only_in_values():
    assert escape_supplementary_characters('metadata["𠮷"] in ["𠮷田"]') == 'metadata["𠮷"] in ["\\U00020BB7田"]'


def test_search_under_visibility_filter_keeps_recall(index_options):
    vectors, rng = make_unit_vectors(3020, 64), np.random.default_rng(0)
    users, public_mask = rng.integers(2000, size=3000), rng.random(3000) < 0.1
    with ImageIndex(**index_options) as index:
        index.ingest(
            [{"id": n, "embedding": vectors[n], "user": f"u{users[n]}", "public": public_mask[n]} for n in range(3000)]
        )
        for followed_count, seen_ids in [(1000, range(10)), (5, range(1000, 9990))]:
            followed = {f"u{number}" for number in range(followed_count)}
            where = {"$or": [{"public": True}, {"user": followed}], "$not": {"id": seen_ids}}
            visible = [n for n in np.flatnonzero(public_mask | (users < followed_count)) if n not in seen_ids]
            recalls = []
            for query, (_, hits) in zip(vectors[3000:], index.search_many(vectors[3000:], where=where), strict=True):
                assert {int(hit.id) for hit in hits} <= set(visible)
                expected_ids = np.array(visible)[np.argsort(-vectors[visible] @ query)[:10]]
                recalls.append(np.isin([int(hit.id) for hit in hits], expected_ids).mean())
            assert np.mean(recalls) > 0.95


def test_date_bound_includes_whole_day(index):
    times = ["2019-05-14T23:59:59", "2019-05-15", "2019-05-15T12:00:00", "2019-05-16T00:00:00"]
    index.ingest([{"id": time, "tags": "any1", "taken": time} for time in times])
    for day in (datetime.date(2019, 5, 15), "2019-05-15"):
        for symbol, expected in {"<": times[:1], "<=": times[:3], ">=": times[1:], ">": times[3:]}.items():
            assert sorted(hit.id for hit in index.scan(where={"taken": {symbol: day}})) == expected


def test_every_read_hides_records_that_fail_filter(index, records):
    secret = {"tags": ["secretword"], "public": False, "country": "Secretland"}
    index.ingest([records[1] | secret | {"id": f"secret{number}"} for number in range(3)])
    vector = records[1]["embedding"]

    def read_all(**filters):
        results = [
            index.complete_tag("secret", **filters),
            index.suggest_tags(embedding=vector, k=99, **filters),
            index.facets(**filters),
            index.copies(embedding=vector, **filters),
            index.duplicates(**filters),
            index.unknown_tags(["secretwrod"], **filters).replace("secretwrod", ""),
            index.search(text="secretwrod", **filters).parsed.parts,
            index.search(text="t1-1 in Secretland", **filters).parsed.parts,
            index.get_filter_hint(where={"country": "Scretland"} | filters.get("where", {})),
        ]
        return ["secret" in repr(result).lower() for result in results]

    assert all(read_all())
    where = {"public": {"!=": False}}
    assert not any(read_all(where=where))
    assert index.get("r1", where=where).id == "r1"
    with pytest.raises(NotFoundError):
        index.get("secret0", where=where)
    for hit_id, query_id in [("secret0", "r1"), ("r1", "secret0")]:
        with pytest.raises(NotFoundError):
            index.explain(hit_id, id=query_id, where=where)
    with pytest.raises(InputError, match="Check its spelling"):
        index.scan(where=where | {"contry": {"!=": "a"}})
    assert index.get_filter_hint(where=where, with_tags="secretword") == "No matching record has the tag 'secretword'."


def test_misspelled_negated_name_is_refused(index):
    index.update("r5", metadata={"public": False, "user": "ann", "is_hidden": True})
    for where, suggestion in [
        ({"pubilc": {"!=": False}}, "public"),
        ({"$not": {"$or": [{"year": 1}, {"Public": False}]}}, "public"),
        ({"$not": {"isHidden": True}}, "is_hidden"),
        ({"tag": {"!=": "nsfw"}}, "tags"),
    ]:
        for read in (index.facets, index.newest, index.scan):
            with pytest.raises(InputError, match=f"Did you mean '{suggestion}'"):
                read(where=where)
    assert len(index.search(tags="any1", where={"flagged": {"!=": True}})) == 10
    assert index.scoped(user="bob").search(tags="any1", where={"pubilc": {"!=": False}}) == []


def test_empty_result_names_nearest_stored_value(index, cli_flags):
    index.update("r5", metadata={"country": "Iceland", "user": "ann", "tenant": "acme2", "color": "Red"})
    expected = "No record has the country 'iceland' (did you mean 'Iceland'?)."
    assert index.search(tags="any1", where={"country": "iceland"}).hint == expected
    assert expected in run_command("list", "--where", "country=iceland", *cli_flags).stderr
    assert "'Red'" in index.newest(where={"color": "red"}).hint
    assert "'country'" in index.get_filter_hint(where={"contry": "Iceland"})
    assert "'any1'" in index.get_filter_hint(with_tags="anyy1")
    for where in ({"user": "Ann"}, {"tenant": "acme3"}, {"country": "Iceland", "year": 1}):
        assert index.get_filter_hint(where=where) is None


def test_command_line_takes_json_filter(index, cli_flags):
    arguments = ["--where", '{"$or": [{"id": "r1"}, {"id": ["r2", "r3"]}]}', "--where", "id!=r2"]
    lines = run_command("list", *arguments, *cli_flags).stdout.splitlines()
    assert sorted(line.split("\t")[0] for line in lines) == ["r1", "r3"]


def test_filter_beyond_limit_is_refused(index):
    cyclic = {}
    cyclic["$not"] = cyclic
    for where, message in [
        (cyclic, "16 deep"),
        ({"user": range(10**12)}, "10,000 values"),
        ({"$or": [{"user": "a"}] * 200}, "as a list"),
        ({"user": ["x" * 1000] * 3000}, "bytes"),
        ({"$or": {"user": "a"}}, "list of filters"),
        ({"$nor": []}, "not one of"),
        ({"user": [["a"]]}, "must be compared"),
        ({"user": "\ud800"}, "Unicode"),
        ({"tags": {">": "a"}}, "only == and !="),
    ]:
        with pytest.raises(InputError, match=message):
            index.scan(where=where)


def test_delete_spares_rows_that_milvus_wrongly_selects(index, monkeypatch):
    monkeypatch.setattr(FilterCompiler, "compile_condition", lambda *_: "known >= 0")
    index.delete(where={"year": {">": 2000}})
    assert {hit.metadata["year"] for hit in index.scan()} == {2000}


def test_invalid_filter_is_not_classified_by_its_text(index):
    for text in ("rate limit", "not loaded", "results exceed", "limit of collections", "auth", "permission deny"):
        with pytest.raises(InputError, match="filter can't be used"):
            index.search(tags="any1", filter=f'album == "{text}"')
