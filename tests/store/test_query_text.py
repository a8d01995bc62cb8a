"""Places, dates, file names, exclusions and typos in a query's text."""

import numpy as np
import pytest
from commands import run_command
from support import make_unit_vectors

from milvus_phh import ImageIndex
from milvus_phh.errors import StoreError
from milvus_phh.features.queries import QueryReader
from milvus_phh.store import Generation, row_codec

PLACES = [("Rome", "Italy"), ("Nice", "France"), ("Orange", "France"), ("New York City", "United States")]
PLACES += [("Reykjavík", "Iceland"), ("Izmir", "Turkey"), ("Reading", "United Kingdom")]
SUBJECTS = ["dog", "sunset", "bird", "orange", "book"]


@pytest.fixture
def library(index_options):
    records = [
        {
            "id": f"2019/IMG_{number:04}.jpg",
            "tags": [SUBJECTS[number % 5], *["water"] * (number % 2)],
            "place": PLACES[number % 7][0],
            "country": PLACES[number % 7][1],
            "taken": f"{2019 + number % 3}-{number % 12 + 1:02}-{number % 28 + 1:02}T12:00:00",
            "album": ["Wedding", "Summer trip"][number % 4] if number % 4 < 2 else None,
            "camera": ["NIKON D90", "Canon EOS 5D"][number % 11 > 0],
            "people": ["Zoë Ørsted"] * (number < 3),
        }
        for number in range(210)
    ]
    with ImageIndex(**index_options) as index:
        index.ingest(records, bits=32)
        yield index


def describe_parse(index, text):
    parsed = index.search(text=text).parsed
    return parsed.text, [f"{'-' * part.is_negated}{part.name or part.kind}={part.value}" for part in parsed.parts]


@pytest.mark.milvus
def test_text_is_parsed_into_subject_and_parts(library):
    expected_by_text = {
        "iceland": (None, ["country=Iceland"]),
        "photos from 2021": (None, ["date=2021"]),
        "photos of dogs in Rome": ("dogs", ["place=Rome"]),
        "rome dog": ("dog", ["place=Rome"]),
        "dog in Nice": ("dog", ["place=Nice"]),
        "Nice, France": (None, ["place=Nice", "country=France"]),
        "sunset in reykjavik, May 2020": ("sunset", ["place=Reykjavík", "date=2020-05"]),
        "dog in new york": ("dog", ["place=new york"]),
        "dog taken with nikon": ("dog", ["camera=nikon"]),
        "summer trip": (None, ["album=Summer trip"]),
        "zoe orsted": (None, ["people=Zoë Ørsted"]),
        "15th of March, 2020": (None, ["date=2020-03-15"]),
        "dog on 05/06/2020": ("dog", ["date=2020-06-05 or 2020-05-06"]),
        "dogs before 2020": ("dogs", ["date=before 2020"]),
        "2019-2020 dog": ("dog", ["date=2019 to 2020"]),
        "img_0007.JPG": (None, ["file=img_0007.JPG"]),
        "IMG_0007": (None, ["file=IMG_0007"]),
        "birds but no water": ("birds", ["-subject=water"]),
        "bird -water in Rome": ("bird", ["-subject=water", "place=Rome"]),
        "not dogs or birds": (None, ["-subject=dogs", "-subject=birds"]),
        "dog without water and a book": ("dog and a book", ["-subject=water"]),
        "dog not in Rome or Izmir": ("dog", ["-place=Rome", "-place=Izmir"]),
        "bird not in Rome, Izmir or New York City": ("bird", ["-place=Rome", "-place=Izmir", "-place=New York City"]),
        "birds that aren't in water": ("birds", ["-subject=water"]),
        "bird –water w/o dogs": ("bird", ["-subject=water", "-subject=dogs"]),
        'bird -"deep water" -2019': ("bird", ["-subject=deep water", "-date=2019"]),
        "find photos taken in Rome please": (None, ["place=Rome"]),
        "sunset (Rome)?": ("sunset", ["place=Rome"]),
        "a dog at sunset in rome": ("a dog at sunset", ["place=Rome"]),
        "dog Nice": ("dog", ["place=Nice"]),
        "dog in turkey": ("dog", ["country=Turkey"]),
        "dog in Icelnad": ("dog", ["Icelnad=Iceland", "country=Iceland"]),
        "sunest": ("sunset", ["sunest=sunset"]),
        "Icelnad": (None, ["Icelnad=Iceland", "country=Iceland"]),
        "turkey": (None, ["country=Turkey"]),  # nothing else matches it
    }
    assert {text: describe_parse(library, text) for text in expected_by_text} == expected_by_text


def test_ordinary_words_are_not_taken_as_values(library):
    texts = [
        "a nice dog",
        "Nice dog",
        "A Nice Dog",
        "dog in orange",
        "orange",
        "Reading a book",
        "turkey dog",
        "york dog",
        "an izmir dog",
        "eos dog",
        "a dog with an Orange book",
    ]
    for text in [*texts, 'dog "in Rome"', "dog 1984", "dog no. 5", "dog at -5", "2 dogs"]:
        assert describe_parse(library, text) == (text, [])


@pytest.mark.milvus
def test_parts_filter_like_where(library):
    def get_ids(**query):
        return {hit.id for hit in library.search(**query, k=300) if not hit.weak}

    for text, subject, where in [
        ("dog in Rome", "dog", {"place": "Rome"}),
        ("dog in Rome or Izmir since March 2020", "dog", {"place": ["Rome", "Izmir"], "taken": {">=": "2020-03"}}),
        ("dog in Rome or Iceland", "dog", {"$or": [{"place": "Rome"}, {"country": "Iceland"}]}),
        ("dog not in Rome and Izmir", "dog", {"place": {"!=": ["Rome", "Izmir"]}}),
        ("dog after 2019 before 2021", "dog", {"taken": {">=": "2020", "<": "2021"}}),
        ("dog between March 2019 and 2020-05-14", "dog", {"taken": {">=": "2019-03", "<=": "2020-05-14"}}),
        ("birds without water", "birds", {"tags": {"!=": "water"}}),
    ]:
        assert get_ids(text=text) == get_ids(text=subject, where=where) != set()
    assert library.search(text="Iceland", k=300) == library.newest(300, where={"country": "Iceland"}).records
    assert get_ids(text="IMG_0007.jpg") == {"2019/IMG_0007.jpg"}
    assert get_ids(text="dog in 1999") == set()
    assert {hit.metadata["place"] for hit in library.search(text="in Rome", id="2019/IMG_0001.jpg")} == {"Rome"}


def test_tag_stands_in_for_missing_place(library):
    library.ingest([{"id": "a", "tags": "dog, rome"}, {"id": "b", "tags": "dog, rome", "place": "Izmir"}])
    assert {"a", "b"} & {hit.id for hit in library.search(text="dog in Rome", k=50)} == {"a"}


def test_ambiguous_value_leads_and_pages_join(library):
    hits = library.search(text="Orange", k=66)
    assert [hit.metadata["place"] == "Orange" for hit in hits] == [True] * 30 + [False] * 36
    assert all("orange" in hit.tags for hit in hits[30:])
    for offset, k in [(5, 10), (25, 10), (40, 20)]:
        assert library.search(text="Orange", k=k, offset=offset) == hits[offset : offset + k]


def test_literal_negation_is_found(library):
    library.ingest([{"id": "sign", "tags": "No Parking, dog"}, {"id": "band", "title": "Dogs Without Water, live"}])
    for text, expected_id in [("no parking", "sign"), ("no parking sign", "sign"), ("dogs without water", "band")]:
        assert library.search(text=text)[0].id == expected_id
    library.update("2019/IMG_0007.jpg", title="Not a cloud")
    assert not any("water" in hit.tags for hit in library.search(text="birds without water", k=50))
    assert "sign" not in [hit.id for hit in library.search(text="no parking in Rome")]
    assert "sign" in [hit.id for hit in library.search(text="dog, no parking", k=50)]


def test_remainder_of_part_omits_only_that_part(library, cli_flags):
    parts = library.search(text="dog in Rome but no water, 2020").parsed.parts
    assert [part.remainder for part in parts] == [
        "dog but no water, 2020",
        "dog in Rome, 2020",
        "dog in Rome but no water",
    ]
    parts = library.search(text="birds without water or dogs").parsed.parts
    assert [part.remainder for part in parts] == ["birds without dogs", "birds without water"]
    (correction,) = library.search(text="sunest").parsed.parts
    assert library.search(text=correction.remainder) == []
    assert (
        "Searching for 'dog', place 'Rome', without 'water'."
        in run_command("search", "dog in Rome -water", *cli_flags).stderr
    )


@pytest.mark.milvus
def test_words_match_across_spellings_and_scripts(library):
    record_by_text = {
        "เชียงใหม่": {"title": "งานแต่งงานที่เชียงใหม่"},
        "pruhonice": {"tags": ["Průhonice"]},
        "Łódź": {"title": "lodz"},
        "αθηνα": {"title": "Αθήνα"},
        "party": {"title": "🎉parties🎉"},
        "🐈": {"title": "Tom🐈‍⬛"},
        "skiing": {"tags": ["skis"]},
        "graduation": {"event": {"kind": "Her graduation day"}},
        "harbour": {"id": "trips/harbour-at-dawn.jpg"},
    }
    records = [{"id": f"r{number}"} | record for number, record in enumerate(record_by_text.values())]
    library.ingest(records)
    assert [library.search(text=text)[0].id for text in record_by_text] == [record["id"] for record in records]
    assert library.search(tags="pruhonice")[0].id == "r1"
    assert library.complete_tag("pru") == ["průhonice"]


def test_model_excludes_subject_from_untagged_records(index_options, monkeypatch):
    vectors = make_unit_vectors(1500, 64)
    birds, water = (vectors - vectors.mean(axis=0))[:2]
    text_vectors = {"birds": birds + water / 2, "water": water}
    monkeypatch.setattr(QueryReader, "embed_text", lambda self, text: text_vectors[text] / 4)
    water_scores = (vectors @ water - (vectors @ water).mean()) / (vectors @ water).std()
    with ImageIndex(**index_options) as index:
        index.ingest([{"id": number, "embedding": vector} for number, vector in enumerate(vectors)])

        def measure_water(**query):
            return np.mean([water_scores[int(hit.id)] for hit in index.search(**query)])

        assert measure_water(text="birds but no water") < measure_water(text="birds") - 0.7
        assert measure_water(text="not water") < -1
        assert measure_water(text="-water", id="1") < measure_water(id="1") - 1


@pytest.mark.milvus
def test_migration_adds_tokens_and_survives_interruption(index_options, encoder, records, monkeypatch):
    with monkeypatch.context() as patch, ImageIndex(**index_options, encoder=encoder) as index:
        patch.setattr(row_codec, "iter_record_tokens", lambda *_: ())
        index.ingest([row | {"place": "Rome", "groups": [number]} for number, row in enumerate(records)])
        stored_hits = list(index.scan())
        with index._store.acquire_lock() as lock:
            index._store.change_state(lock, live=lock.state.live.model_copy(update={"token_version": 0}))

    def refuse_write(*_):
        raise StoreError("The token's user lacks a privilege.")

    with monkeypatch.context() as patch:
        patch.setattr(Generation, "write_rows", refuse_write)
        with ImageIndex(**index_options) as index:
            assert [hit.id for hit in index.scan(where={"groups": 7})] == ["r7"]
            assert index.search(text="Rome") == []
    with ImageIndex(**index_options) as index:
        assert len(index.search(text="Rome", k=400)) == len(records)
        assert list(index.scan()) == stored_hits
        assert index.search(embedding=records[5]["embedding"], exact=True)[0].id == "r5"
