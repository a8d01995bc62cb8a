"""Tests that a table yields the same records in every file format."""

import bz2
import datetime
import decimal
import gzip
import json
import lzma
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from support import read_rows

from milvus_phh import read_records
from milvus_phh.errors import InputError

ROWS = [
    {"id": "007", "tags": ["New York", "taxi"], "bow": [1, 0, 2], "year": 2020, "score": 1.5},
    {"id": "12345678901234567890123", "tags": ["été"], "bow": [0, 3, 1], "year": 1999, "score": 0.25},
]
CSV = 'id,tags,bow,year,score\n007,"New York,taxi",1 0 2,2020,1.5\n12345678901234567890123,été,0 3 1,1999,0.25\n'
SEMICOLON_CSV = (
    "id;tags;bow;year;score\n007;New York, taxi;1 0 2;2020;1,5\n12345678901234567890123;été;0 3 1;1999;0,25\n"
)
JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS)

TEXT_FILES = {
    "plain.csv": CSV.encode(),
    "bom-crlf.CSV": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "old-mac.csv": CSV.replace("\n", "\r").encode(),
    "semicolons.csv": SEMICOLON_CSV.encode(),
    "excel-hint.csv": f"sep=;\n{SEMICOLON_CSV}".encode(),
    "tabs.tsv": SEMICOLON_CSV.replace(";", "\t").replace(",5", ".5").replace(",25", ".25").encode(),
    "header.csv": CSV.replace("id,tags,bow", " ID , Tags ,BOW").encode(),
    "empty-rows.csv": CSV.replace("\n", "\n\n,,,,\n").encode(),
    "title.csv": f"Our photos, with tags and ids,,,,\nExported 2024\n\n{CSV}".encode(),
    "trailing-commas.csv": CSV.replace("\n", ",,\n").encode(),
    "pandas.csv": pd.DataFrame(ROWS).to_csv().encode(),
    "pandas-arrays.csv": pa.Table.from_pylist(ROWS).to_pandas().reset_index(names="Unnamed: 0").to_csv().encode(),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "packed.csv.bz2": bz2.compress(CSV.encode()),
    "packed.jsonl.xz": lzma.compress(JSON_LINES.encode()),
    "packed.jsonl.zst": pa.compress(JSON_LINES.encode(), "zstd", asbytes=True),
    "lines.jsonl": JSON_LINES.encode(),
    "lines.json": f"\n{JSON_LINES}".replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "long-integer.jsonl": JSON_LINES.replace('"12345678901234567890123"', "12345678901234567890123").encode(),
    "array.json": json.dumps(ROWS, indent=2).encode(),
}


@pytest.fixture
def expected_result():
    """The result of `read_rows` for ROWS, which every other format must match."""
    rows, errors = read_rows(ROWS)
    assert not errors
    assert [row["id"] for row in rows] == ["007", "12345678901234567890123"]
    assert rows[0]["terms"] == ["new york", "taxi"]
    assert json.loads(rows[0]["metadata"]) == {"year": 2020, "score": 1.5}
    return rows, []


@pytest.mark.parametrize("file_name", TEXT_FILES)
def test_read_parses_text_formats(file_name, expected_result):
    Path(file_name).write_bytes(TEXT_FILES[file_name])
    assert read_rows(file_name) == expected_result


def test_read_accepts_parquet_file_directory_or_glob(expected_result):
    Path("parts").mkdir()
    Path("parts/_SUCCESS").touch()
    pd.DataFrame(ROWS, index=[5, 9]).to_parquet("all.parquet")
    for row_index, row in enumerate(ROWS):
        pq.write_table(pa.Table.from_pylist([row]), f"parts/{row_index}.parquet")
    assert read_rows("all.parquet") == read_rows("parts") == read_rows("parts/*.parquet") == expected_result


def test_read_accepts_in_memory_tables(expected_result):
    column_types = {"id": pa.large_string(), "tags": pa.large_list(pa.large_string()), "bow": pa.list_(pa.int8(), 3)}
    table = pa.Table.from_pylist(ROWS, pa.schema(column_types | {"year": pa.int16(), "score": pa.float32()}))
    assert (
        read_rows(table)
        == read_rows(pd.DataFrame(ROWS))
        == read_rows(iter(ROWS))
        == read_rows(table.to_batches()[0])
        == expected_result
    )


def test_read_handles_pandas_and_arrow_edge_cases():
    frame = pd.DataFrame({"id": [0, 1], "tags": ["a", "b"], "title": [pd.NA, "t"]})
    frame.set_index("id").to_parquet("a.parquet")
    assert (
        read_rows("a.parquet")
        == read_rows(frame.set_index("id"))
        == read_rows(frame.to_dict("records"))
        == read_rows(frame)
    )
    assert [row["metadata"] for row in read_rows(frame.assign(iso=[100, "auto"]))[0]] == [
        '{"iso":100}',
        '{"iso":"auto"}',
    ]

    latin1_tags = pa.array([b"a", b"\xe9", b"c"]).view(pa.string())
    rows, errors = read_rows(
        pa.table({"id": [1, 2, 3], "tags": latin1_tags, "day": pa.array([0, 0, -800_000], pa.date32())})
    )
    assert ([row["id"] for row in rows], [error.field for error in errors]) == (["1"], ["tags", "metadata"])
    (row,), _ = read_rows([{"id": b"a", "title": b"hi", "tags": [b"x"], "embedding": "0,5 -0,25"}])
    assert (row["title"], row["tags"], row["embedding"]) == ("hi", ["x"], [0.5, -0.25])


@pytest.mark.parametrize("file_format", ["parquet", "csv"])
def test_read_adds_hive_partition_columns(file_format):
    rows = [{"id": "a", "tags": "x", "year": 2020, "city": "São Paulo/SP"}, {"id": "b", "tags": "y", "year": 2021}]
    table = pa.Table.from_pylist(rows)
    pyarrow.dataset.write_dataset(
        table, "k=v/set", format=file_format, partitioning=["year", "city"], partitioning_flavor="hive"
    )
    pyarrow.dataset.write_dataset(table, "k=v/set/_temporary", format=file_format)
    assert read_rows("k=v/set") == read_rows(f"k=v/set/year*/*/*.{file_format}") == read_rows(table)
    assert read_rows("k=v/set/year=2021")[0] == read_rows(table)[0][1:]


def test_read_rejects_stale_pandas_range_index():
    frame = pd.DataFrame({"tags": list("bca"), "year": [1, 2, 1]}, pd.RangeIndex(100, 103, name="id"))
    frame.to_parquet("parts", partition_cols=["year"])
    for source in ("parts", pa.Table.from_pandas(frame).sort_by("tags")):
        with pytest.raises(InputError, match="reset_index"):
            read_rows(source)
    assert [row["id"] for row in read_rows(frame.sort_values("tags"))[0]] == ["102", "100", "101"]
    assert read_rows(frame.assign(year=pd.arrays.SparseArray([1, 2, 1]))) == read_rows(frame)
    assert read_rows(frame.reset_index().set_index(["year", frame.index]))[0][1]["metadata"] == '{"year":2}'
    with pytest.raises(InputError, match="two columns"):
        read_rows(frame.rename(columns={"year": "tags"}))


def test_read_converts_decimal_and_json_columns():
    columns = {
        "id": pa.array([decimal.Decimal(0), decimal.Decimal(10)], pa.decimal128(38, 9)),
        "metadata": pa.array(['{"year": 2020}', '{"year": 2021}'], pa.json_()),
    }
    assert read_rows(pa.table(columns)) == read_rows([{"id": 0, "year": 2020}, {"id": 10, "year": 2021}])


def test_sharded_part_pickles_only_its_own_rows():
    table = pa.table({"id": np.arange(100_000)})
    assert max(len(pickle.dumps(part)) for part in read_records(table).iter_parts(sharded=True)) < table.nbytes / 5


def test_read_rejects_directory_with_mixed_formats():
    Path("a.csv").write_text(CSV)
    Path("b.jsonl").write_text(JSON_LINES)
    with pytest.raises(InputError, match="multiple formats"):
        read_rows(".")


def test_read_applies_column_mapping(expected_result):
    Path("a.csv").write_text(CSV.replace("id,tags", "Photo ID,Keywords"), encoding="utf-8")
    with pytest.raises(InputError, match="Its columns are: Photo ID, Keywords, bow, year"):
        read_rows("a.csv")
    assert read_rows("a.csv", columns={"id": "photo id", "tags": "keywords"}) == expected_result


def test_read_rejects_table_without_content_columns():
    Path("a.csv").write_text("id,keywords\n1,cat\n")
    with pytest.raises(InputError, match=r"no tags, file, bow or embedding\. Its columns are: id, keywords"):
        read_rows("a.csv")


def test_read_requires_explicit_non_utf8_encoding(expected_result):
    Path("a.csv").write_text(CSV, encoding="cp1252")
    with pytest.raises(InputError, match="not UTF-8"):
        read_rows("a.csv")
    assert read_rows("a.csv", encoding="cp1252") == expected_result


def test_read_resolves_paths_relative_to_table(tmp_path):
    Path("data").mkdir()
    Path("data/a.csv").write_text("file\nimages\\1.jpg\n/abs/2.jpg\n")
    assert [row["file"] for row in read_rows("data/a.csv")[0]] == [str(tmp_path / "data/images/1.jpg"), "/abs/2.jpg"]


def test_read_converts_metadata_to_json_types():
    values = {
        "day": datetime.date(2020, 1, 2),
        "at": datetime.datetime(2020, 1, 2, 3, 4),
        "price": decimal.Decimal("1.50"),
        "gap": float("nan"),
        "nested": {"a": [1, 2]},
    }
    expected = {"day": "2020-01-02", "at": "2020-01-02T03:04:00", "price": 1.5, "gap": None, "nested": {"a": [1, 2]}}
    for source in ([{"id": 1, **values}], pa.Table.from_pylist([{"id": 1, **values}])):
        assert json.loads(read_rows(source)[0][0]["metadata"]) == expected
    Path("a.csv").write_text("id,tags,zip,n,ok,day,big\n1,a,01234,-3,TRUE,2020/01/02,99999999999999999999\n")
    expected = {"zip": "01234", "n": -3, "ok": True, "day": "2020-01-02", "big": "99999999999999999999"}
    assert json.loads(read_rows("a.csv")[0][0]["metadata"]) == expected


@pytest.mark.parametrize("day", ["31 Jan 2024", "31-Jan-2024", "January 31, 2024"])
def test_read_warns_about_non_iso_date(day, caplog):
    Path("a.tsv").write_text(f"id\ttags\tday\n1\tx\t{day}\n")
    assert read_rows("a.tsv")[0][0]["metadata"] == f'{{"day":"{day}"}}'
    assert f"day has values like {day!r}" in caplog.text


def test_read_parses_grouped_numbers_and_warns_about_ambiguous_values(caplog):
    Path("a.tsv").write_text("id\ttags\ta\tb\tc\td\n1\tx\t1,234.5\t1.234,5\t1234.56.78\t01/02/2024\n")
    assert json.loads(read_rows("a.tsv")[0][0]["metadata"]) == {
        "a": 1234.5,
        "b": 1234.5,
        "c": "1234.56.78",
        "d": "01/02/2024",
    }
    assert "row 2: d has values like '01/02/2024'" in caplog.text


@pytest.mark.parametrize(
    ("invalid_fields", "field", "reason"),
    [
        ({"id": None}, "id", "missing"),
        ({"id": 1.5}, "id", "floating-point"),
        ({"id": 1e20}, "id", "floating-point"),
        ({"id": "é" * 513}, "id", "1,024 bytes"),
        ({"id": "\ud800"}, "id", "Unicode"),
        ({"bow": [1, -1]}, "bow", "negative"),
        ({"embedding": [1, np.nan]}, "embedding", "not finite"),
        ({"embedding": [1e300]}, "embedding", "not finite"),
        ({"embedding": [1, None]}, "embedding", "missing"),
        ({"embedding": "[0.1 ... 0.2]"}, "embedding", "truncated"),
        ({"embedding": ["x"]}, "embedding", "numbers"),
        ({"embedding": [0] * 12_001}, "embedding", "12,000"),
        ({"tags": {"a": 1}}, "tags", "list of strings"),
        ({"tags": "['a', 'b"}, "tags", "list"),
        ({"tags": [str(n) for n in range(1001)]}, "tags", "1,000"),
        ({"tags": ["x" * 20_000]}, "tags", "bytes"),
        ({"title": "x" * 20_000}, "title", "bytes"),
        ({"note": "x" * 70_000}, "metadata", "limit"),
        ({"deep": json.loads("[" * 20 + "]" * 20)}, "metadata", "nested"),
    ],
)
def test_read_rejects_only_invalid_row(invalid_fields, field, reason):
    valid_fields = {"tags": ["a"], "bow": [1, 2], "embedding": [3, 4]}
    rows, (error,) = read_rows(
        [{"id": "a", **valid_fields}, {"id": "b", **valid_fields, **invalid_fields}, {"id": "c", **valid_fields}]
    )
    assert [(row["id"], row["bow"], row["embedding"]) for row in rows] == [
        (record_id, [1, 2], [3, 4]) for record_id in "ac"
    ]
    assert (error.row, error.field) == (2, field)
    assert reason in error.reason


def test_read_reports_malformed_line_numbers():
    Path("a.jsonl").write_text('{"id": 1, "tags": "a"}\n\n{"id": 2,\n7\n' + "[" * 100_000 + '\n{"id": 3}\n')
    Path("a.csv").write_text("Title\nid,tags\n1,a\n2,a,b\n3,c\n")
    for file_name, row_numbers in (("a.jsonl", [3, 4, 5]), ("a.csv", [4])):
        rows, errors = read_rows(file_name)
        assert [row["id"] for row in rows] == ["1", "3"]
        assert [(error.source, error.row) for error in errors] == [
            (file_name, row_number) for row_number in row_numbers
        ]


@pytest.mark.parametrize(
    ("file_name", "data", "message"),
    [
        ("a.csv", b'id,tags\n1,"a\n2,b\n', "row 2: a quotation mark"),
        ("a.csv", b"id,tags,Tags\n1,a,b\n", "two columns"),
        ("a.jsonl", b'{"id": "' + b"x" * 2**22 + b'"}', "longer than the limit"),
        ("a.json", b'[{"id": 1}', "valid JSON"),
        ("a.parquet", b"PAR1", "Parquet"),
        ("a.csv.gz", b"id,tags", "can't be read"),
        ("a.xlsx", b"", "Parquet, JSON, CSV"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_read_rejects_malformed_file(file_name, data, message):
    Path(file_name).write_bytes(data)
    with pytest.raises(InputError, match=f"{file_name}.*{message}"):
        read_rows(file_name)
