import json
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import read_rows

from milvus_phh.errors import InputError
from milvus_phh.records.tags import normalize_tag, parse_tags

TAG_LISTS = st.lists(st.from_regex(r"[a-zé猫]{1,6}( [a-z]{1,6})?", fullmatch=True), min_size=1, max_size=6, unique=True)


def read_terms(tags):
    return read_rows([{"id": "a", "tags": tags}], tag_separator="auto")[0][0]["terms"]


@given(TAG_LISTS, st.sampled_from([",", ", ", ";", " ; ", "|"]))
def test_read_splits_tags_on_each_separator(tags, separator):
    assert read_terms(separator.join(tags)) == tags


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8), max_size=5))
def test_parse_tags_round_trips_serialized_lists(tags):
    for serialized in (json.dumps(tags), json.dumps(tags, ensure_ascii=False), repr(tags), str(np.array(tags, object))):
        assert parse_tags(serialized) == tags


@given(TAG_LISTS)
def test_read_normalizes_and_deduplicates_tags(tags):
    unnormalized_tags = [f"  #{unicodedata.normalize('NFD', tag.upper()).replace(' ', '  ')} " for tag in tags]
    assert read_terms([*unnormalized_tags, "", None, *tags]) == tags


@given(st.text())
def test_normalize_tag_is_idempotent(tag):
    assert normalize_tag(normalize_tag(tag)) == normalize_tag(tag)


def test_read_parses_hashtags_and_brackets():
    assert read_terms("#sunset #New York") == ["sunset", "new york"]
    assert read_terms("[draft], C#") == ["[draft]", "c#"]
    assert read_terms("[cat, new york]") == read_terms('{cat,"new york"}') == ["cat", "new york"]
    assert read_terms(["Paris, France"]) == ["paris, france"]


def test_read_requires_tag_separator_for_space_separated_tags():
    Path("a.csv").write_text("id,tags\n1,sunset beach sea\n2,cat kitten pet cute\n")
    with pytest.raises(InputError, match="tag_separator"):
        read_rows("a.csv")
    assert read_rows("a.csv", tag_separator="space")[0][0]["terms"] == ["sunset", "beach", "sea"]
    assert read_rows("a.csv", tag_separator=",")[0][0]["terms"] == ["sunset beach sea"]
    assert parse_tags('taxi "new york"', "space") == ["taxi", "new york"]
