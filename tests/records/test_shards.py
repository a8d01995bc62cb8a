import json
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shards
from support import read_rows

from milvus_phh import ImageIndex
from milvus_phh.errors import InputError
from milvus_phh.records import packed
from milvus_phh.records.image_io import ImageError, decode_image


@pytest.fixture
def image_paths(image_directory):
    return sorted(image_directory.glob("*.jpg"))[:24]


def read_valid_rows(source, **read_options):
    rows, errors = read_rows(source, **read_options)
    assert not errors
    return rows


@pytest.mark.parametrize("row_group_size", [1, 7, 100])
def test_parquet_images_support_random_access(image_paths, row_group_size):
    shards.write_hugging_face_parquet(
        "a.parquet", image_paths, row_group_size, caption=[[f"a {n}", "b "] for n in range(24)]
    )
    rows = read_valid_rows("a.parquet")
    assert [row["title"] for row in rows] == [f"a {n} / b" for n in range(24)]
    for row, image_path in random.Random(0).choices(list(zip(rows, image_paths, strict=True)), k=60):
        assert packed.read_packed_image(row["file"]) == image_path.read_bytes()


def test_read_hugging_face_directory_with_class_labels_and_renamed_image_column(image_paths):
    features = {"label": {"_type": "ClassLabel", "names": ["cat", "dog"]}, "tags": [{"names": ["x", "y"]}]}
    shards.write_hugging_face_parquet(
        "set/data/train-0.parquet", image_paths[:2], features=features, label=[1, -1], tags=[[1, 0], []]
    )
    table = pq.read_table("set/data/train-0.parquet")
    pq.write_table(
        table.rename_columns(["img", "label", "tags"]).cast(table.schema.set(0, table.field(0).with_name("img"))),
        "set/data/train-0.parquet",
    )
    Path("set/dataset_infos.json").write_text("{}")
    rows = read_valid_rows("set")
    assert [(row["tags"], json.loads(row["metadata"])["label"]) for row in rows] == [(["y", "x"], "dog"), ([], None)]
    assert packed.read_packed_image(rows[1]["file"]) == image_paths[1].read_bytes()


def test_read_img2dataset_parquet_reports_failed_downloads(image_paths):
    pq.write_table(
        pa.table({"jpg": [image_paths[0].read_bytes(), None], "exif": ["GPS", None], "key": ["0", "1"]}), "a.parquet"
    )
    rows, errors = read_rows("a.parquet")
    assert [row["metadata"] for row in rows] == ['{"key":"0"}']
    assert [(error.row, error.reason) for error in errors] == [(2, "has no image")]


def test_ingest_keeps_rows_with_duplicate_images(image_paths):
    shards.write_hugging_face_parquet("a.parquet", image_paths[:8] * 3)
    with ImageIndex("a.db") as index:
        assert (
            index.ingest("a.parquet", visual="sift").stored == index.ingest("a.parquet").unchanged == len(index) == 24
        )


def test_ingest_preserves_ids_after_resharding(image_paths, decoded_images):
    shards.write_hugging_face_parquet("old/a.parquet", image_paths, text=[f"n{n}" for n in range(24)])
    with ImageIndex("a.db") as index:
        index.ingest("old", visual="sift")
        titles, _ = {hit.id: hit.title for hit in index.scan()}, decoded_images.clear()
        assert index.ingest("old").unchanged == 24
        table = pq.read_table("old/a.parquet")
        shutil.rmtree("old")
        pq.write_table(table[:9], "b0.parquet"), pq.write_table(table[9:], "b1.parquet")
        assert not index.ingest("b*.parquet").rejects
        assert ({hit.id: hit.title for hit in index.scan()}, decoded_images) == (titles, [])
        assert not Path("milvus-phh-uploads").exists()
        assert index.search(image=image_paths[5], k=1)[0].title == "n5"


@pytest.mark.parametrize("name", ["a.parquet", "00000.tar"])
def test_decode_rejects_reference_into_rewritten_shard(image_paths, name):
    def write_shard(shard_images):
        if name == "a.parquet":
            shards.write_hugging_face_parquet(name, shard_images, id=["x", "y"])
        else:
            shards.write_img2dataset(".", shard_images)
        return read_valid_rows(name)[0]["file"]

    decode_image(old_reference := write_shard(image_paths[:2]), 8)
    new_reference = write_shard(image_paths[1::-1])
    assert packed.read_packed_image(new_reference) == image_paths[1].read_bytes()
    with pytest.raises(ImageError, match="its shard has changed"):
        decode_image(old_reference, 8)


def test_swap_rereads_img2dataset_shards(image_paths):
    shards.write_img2dataset("set", image_paths[:12]), shards.write_img2dataset("set", image_paths[12:], 1)
    assert read_valid_rows("set") == read_valid_rows("set/{00000..00001}.tar") == read_valid_rows("set/*.tar")
    with ImageIndex("a.db", store_features=False) as index:
        index.ingest("set", visual="sift")
        hit = index.get("000010002")
        assert (hit.title, "exif" in hit.metadata) == (f"photo {image_paths[14].stem}", False)
        assert index.swap(bits=64).switched
        assert index.search(image=image_paths[14], k=1)[0].id == hit.id
        Path("set/00001.tar").unlink()
        with pytest.raises(InputError, match="12 are missing"):
            index.swap(bits=32)


@pytest.mark.parametrize("duplicated", ["keys", "ids", "images"])
@pytest.mark.parametrize("sources", [("set/b*", "set", "set/a*"), ("set", "set/b*"), ("set/a*", "set/b*", "set")])
def test_ingest_stores_each_row_of_overlapping_shards_once(image_paths, duplicated, sources):
    for name, shard_images in {
        "a": image_paths[:6],
        "b": image_paths[:6] if duplicated == "images" else image_paths[6:12],
    }.items():
        titles = [f"{name}{n}" for n in range(6)]
        if duplicated == "keys":
            files = {f"{n}.jpg": image_path.read_bytes() for n, image_path in enumerate(shard_images)}
            shards.write_tar(f"set/{name}.tar", files | {f"{n}.txt": title for n, title in enumerate(titles)})
        else:
            shards.write_hugging_face_parquet(
                f"set/{name}.parquet", shard_images, caption=titles, **({"id": range(6)} if duplicated == "ids" else {})
            )
    with ImageIndex("a.db") as index:
        assert not any(
            index.ingest(source, visual="sift").rejects for source in (*sources, shutil.copytree("set", "copy"))
        )
        assert sorted(hit.title for hit in index.scan()) == [f"{name}{n}" for name in "ab" for n in range(6)]


def test_ingest_replaces_only_images_from_same_shard(image_paths):
    shards.write_img2dataset("a", image_paths[:12]), shards.write_img2dataset("b", image_paths[:12])
    with ImageIndex("a.db") as index:
        index.ingest("a", visual="sift")
        shards.write_img2dataset("a", image_paths[12:])
        assert (index.ingest("a").stored, len(index)) == (12, 12)
        shutil.rmtree("a")
        assert len(index.ingest("b").rejects) == 12


def test_read_webdataset_converted_to_parquet(image_paths):
    shards.write_hugging_face_parquet(
        "a.parquet", image_paths[:1], __key__=["k"], json=[{"caption": "A dog", "exif": "GPS"}]
    )
    assert [(row["id"], row["title"], "GPS" in row["metadata"]) for row in read_valid_rows("a.parquet")] == [
        ("k", "A dog", False)
    ]


def test_read_tar_groups_irregular_members(image_paths, caplog):
    image_bytes = image_paths[0].read_bytes()
    files = {
        "./d/b.txt": "bee",
        "./d/a.PNG": image_bytes,
        "./d/._a.PNG": "x",
        "./d/b.jpg": image_bytes,
        "./d/a.cls": "3",
        "d/c.txt": "",
    }
    shards.write_tar(
        "a.tar",
        files
        | {
            "e.left.jpg": image_bytes,
            "e.right.jpg": image_bytes,
            "e.json": "{",
            "f.jpg": image_bytes,
            "f.json": '{"tags": ["t"]}',
        },
    )
    rows, errors = read_rows("a.tar")
    assert {row["id"]: (row["title"], row["labels"], row["tags"]) for row in rows} == {
        "d/a": (None, ["3"], []),
        "d/b": ("bee", [], []),
        "e.left.jpg": (None, [], []),
        "e.right.jpg": (None, [], []),
        "f": (None, [], ["t"]),
    }
    assert [error.reason for error in errors] == ["has no image, only d/c.txt"]
    assert "e.json can't be read" in caplog.text


@pytest.mark.parametrize("fraction", [0.3, 0.5, 0.77])
def test_read_truncated_tar_returns_partial_rows_and_error(image_paths, fraction):
    shards.write_img2dataset(".", image_paths)
    data = Path("00000.tar").read_bytes()
    Path("00000.tar").write_bytes(data[: int(len(data) * fraction) // 512 * 512])
    rows, errors = read_rows("00000.tar")
    assert 4 < len(rows) < 24
    assert "truncated" in errors[-1].reason


@pytest.mark.parametrize(
    ("image_subdirectory", "json_options"), [("val2017", {}), ("images/val2017", {"indent": 2, "sort_keys": True})]
)
def test_read_coco_joins_captions_and_locates_images(image_paths, image_subdirectory, json_options):
    rows = read_valid_rows(shards.write_coco("coco", image_paths[:11], image_subdirectory, **json_options))
    assert {row["id"]: (row["title"], row["file"]) for row in rows} == {
        str(n): (f"One {n}. / Two {n}.", str(Path("coco", image_subdirectory, image_paths[n].name).resolve()))
        for n in range(11)
    }
    shutil.rmtree(Path("coco", image_subdirectory))
    with pytest.raises(InputError, match="Put them in"):
        read_rows("coco/annotations")


def test_json_lines_is_not_detected_as_coco():
    Path("a.json").write_text('{"images": [1], "id": "a", "tags": "x"}\n{"images": [{"file_name": "b"}], "id": "b"}')
    assert [row["id"] for row in read_valid_rows("a.json")] == ["a", "b"]


@pytest.mark.parametrize(
    "convert",
    [
        np.float16,
        np.float64,
        np.int8,
        np.asfortranarray,
        lambda array: array.astype(">f4"),
        lambda array: array[:, None],
    ],
)
def test_read_npy_supports_dtypes_and_layouts(convert):
    vectors = np.random.default_rng(0).integers(-99, 99, (20_000, 3)).astype(np.float32)
    np.save("v.npy", convert(vectors))
    rows = read_valid_rows("v.npy")
    assert np.array_equal([row["embedding"] for row in rows], vectors)
    assert (rows[17_000]["id"], rows[17_000]["metadata"]) == ("v.npy:17000", '{"row":17000}')


@pytest.mark.parametrize("values", [np.zeros((4, 8, 8, 3)), np.array([{}, {}]), np.array([["a", "b"]]), np.float32(1)])
def test_read_npy_rejects_non_vector_array(values):
    np.save("v.npy", values)
    with pytest.raises(InputError, match="one vector per row"):
        read_rows("v.npy")


def test_ingest_rejects_id_collisions_between_npy_files():
    rng = np.random.default_rng(0)
    for directory in "ab":
        Path("all", directory).mkdir(parents=True)
        np.save(f"all/{directory}/v.npy", rng.random((30, 8)))
    assert {row["id"] for row in read_valid_rows("all/*/v.npy")} == {
        f"{directory}/v.npy:{n}" for directory in "ab" for n in range(30)
    }
    with ImageIndex("a.db") as index:
        index.ingest("all/a/v.npy")
        index.update("v.npy:3", tags=["mine"])
        assert len(index.ingest("all/b/v.npy").rejects) == 30
        np.save("all/a/v.npy", rng.random((30, 8)))
        assert index.ingest("all/a/v.npy").stored == 30
