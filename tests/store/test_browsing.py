import random

import pytest

from milvus_phh import ImageIndex
from milvus_phh.errors import InputError
from milvus_phh.search import browse

pytestmark = pytest.mark.milvus


@pytest.mark.parametrize("date_key", ["taken", "Created at", "year"])
def test_newest_paginates_by_date_with_undated_last(index_options, date_key, monkeypatch):
    monkeypatch.setattr(browse, "SAMPLE_ROWS", 40)
    rng = random.Random(0)
    dates = [2000 + n % 9 if date_key == "year" else f"{2000 + rng.randrange(90)}-01-02" for n in range(400)]
    rows = [{"id": f"r{n}", "tags": f"t{n % 2}", date_key: date if n % 5 else "once"} for n, date in enumerate(dates)]
    with ImageIndex(**index_options) as index:
        index.ingest(rows)
        for filters, expected_rows in (({}, rows), ({"with_tags": "t1"}, rows[1::2])):
            pages = [index.newest(23, **filters)]
            while pages[-1].after:
                pages.append(index.newest(23, after=pages[-1].after, **filters))
            ids = [hit.id for page in pages for hit in page.records]
            date_id_pairs = sorted(
                ((row[date_key], row["id"]) for row in expected_rows if row[date_key] != "once"), reverse=True
            )
            assert ids[: len(date_id_pairs)] == [record_id for _, record_id in date_id_pairs]
            assert (sorted(ids), pages[0].date) == (sorted(row["id"] for row in expected_rows), date_key)
        with pytest.raises(InputError, match="after"):
            index.newest(after='["year", "x", "a"]')


def test_facets_list_recurring_values_within_scope(index_options):
    rows = [{"id": n, "tags": "a", "user": "ab"[n % 2], "stars": n % 4, "url": f"u{n}", "same": 1} for n in range(20)]
    with ImageIndex(**index_options) as index:
        index.ingest([*rows, {"id": "x", "tags": "a", "user": "b", "album": "Trip", "taken": "2020-01-02"}])
        all_facets, scoped_facets = index.facets(), index.scoped(user="a").facets()
        assert (list(all_facets.values), all_facets.date) == (["album", "user", "stars"], "taken")
        assert (scoped_facets.values, scoped_facets.date) == ({"stars": [(2, 5), (0, 5)]}, None)
