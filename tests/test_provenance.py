"""The merge rules for one record, without Milvus."""

import json

from hypothesis import given
from hypothesis import strategies as st

from milvus_phh.operations.provenance import CALLER, DIRECTORY, Provenance

TABLE, OTHER_TABLE = "0123abcd", "4567cdef"
VALUES = st.fixed_dictionaries(
    {},
    optional={
        "title": st.sampled_from(["A", "B", None]),
        "tags": st.lists(st.sampled_from("xyz"), unique=True),
        **dict.fromkeys(["user", "year"], st.sampled_from([1, "a", False, None])),
    },
)


def apply_steps(*steps):
    """Merge each (source, values) pair in turn, through the stored form, and return the values that result."""
    provenance = Provenance()
    for source, values in steps:
        metadata = {name: value for name, value in values.items() if name not in ("title", "tags")}
        row = {"title": values.get("title"), "tags": values.get("tags") or [], "metadata": json.dumps(metadata)}
        cleared_fields = [name for name in ("title", "tags") if name in values and not values[name]]
        merged = provenance.merge(Provenance.decode(row | {"sources": source}), source, cleared_fields)
        provenance = Provenance.decode(merged.encode())
        assert provenance == merged
    record = provenance.encode()
    return {name: record[name] for name in ("title", "tags") if record[name]} | json.loads(record["metadata"])


@given(st.lists(VALUES, max_size=5))
def test_caller_merges_equal_dict_updates(all_values):
    expected = {name: value for values in all_values for name, value in values.items()}
    expected = {name: value for name, value in expected.items() if value is not None and value != []}
    assert apply_steps(*((CALLER, values) for values in all_values)) == expected


@given(VALUES, VALUES)
def test_table_that_repeats_itself_does_not_undo_caller(table_values, caller_values):
    def drop_nulls(values):
        return {name: value for name, value in values.items() if value is not None}

    steps = [(TABLE, table_values), (CALLER, caller_values)]
    assert drop_nulls(apply_steps(*steps, (TABLE, table_values))) == drop_nulls(apply_steps(*steps))


def test_new_table_value_replaces_caller_value():
    assert apply_steps((TABLE, {"year": 1}), (CALLER, {"year": 2}), (TABLE, {"year": 3})) == {"year": 3}


def test_table_removes_only_its_own_values():
    steps = [(TABLE, {"year": 1, "title": "A"}), (OTHER_TABLE, {"user": "a"}), (CALLER, {"tags": ["x"]}), (TABLE, {})]
    assert apply_steps(*steps) == {"user": "a", "tags": ["x"]}


def test_directory_adds_tags_and_yields_other_values():
    steps = [(TABLE, {"tags": ["x"], "title": "A"}), (DIRECTORY, {"tags": ["y"], "title": "B", "year": 1})]
    assert apply_steps(*steps) == {"tags": ["x", "y"], "title": "A", "year": 1}


def test_scope_value_survives_table_that_omits_it():
    row = {"title": None, "tags": [], "metadata": '{"user":"a","year":1}', "sources": TABLE}
    merged = Provenance.decode(row).with_owner({"user": "a"}).merge(Provenance(), TABLE)
    assert merged.encode()["metadata"] == '{"user":"a"}'


def test_decode_reads_format_2_edit_source_as_caller():
    provenance = Provenance.decode({"title": "A", "tags": ["x"], "metadata": "{}", "sources": "caller,edit:01"})
    assert provenance.encode()["sources"] == CALLER
