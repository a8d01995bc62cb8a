"""Writers for test data sets in third-party formats."""

import io
import json
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pymilvus import DataType, MilvusClient
from support import TOKEN


def write_hugging_face_parquet(path, image_paths, row_group_size=100, features=None, **columns):
    images = [{"bytes": image_path.read_bytes(), "path": image_path.name} for image_path in image_paths]
    info = {"info": {"features": {"image": {"_type": "Image"}} | (features or {})}}
    table = pa.table({"image": images} | columns).replace_schema_metadata({"huggingface": json.dumps(info)})
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=row_group_size)


def write_tar(path, files):
    """Write `files`, a mapping of member names to bytes or text, as an uncompressed tar file."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as shard:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data := data if isinstance(data, bytes) else data.encode())
            shard.addfile(member, io.BytesIO(data))


def write_img2dataset(directory, image_paths, shard_index=0):
    """Write one img2dataset shard: the tar file, its Parquet index and its statistics."""
    files, rows = {}, []
    for index, image_path in enumerate(image_paths):
        key, caption = f"{shard_index:05}{index:04}", f"photo {image_path.stem}"
        rows.append({"key": key, "caption": caption, "status": "success", "exif": '{"GPS GPSLatitude": "[48, 51]"}'})
        files |= {f"{key}.jpg": image_path.read_bytes(), f"{key}.json": json.dumps(rows[-1]), f"{key}.txt": caption}
    write_tar(Path(directory, f"{shard_index:05}.tar"), files)
    pq.write_table(pa.Table.from_pylist(rows), Path(directory, f"{shard_index:05}.parquet"))
    Path(directory, f"{shard_index:05}_stats.json").write_text(json.dumps({"count": len(rows)}, indent=4))


def write_coco(directory, image_paths, image_subdirectory="val2017", **json_options):
    """Write a COCO data set with two captions per image, and return the path of its annotation file."""
    Path(directory, image_subdirectory).mkdir(parents=True, exist_ok=True)
    Path(directory, "annotations").mkdir()
    for image_path in image_paths:
        Path(directory, image_subdirectory, image_path.name).write_bytes(image_path.read_bytes())
    images = [{"license": 1, "file_name": image_path.name, "id": index} for index, image_path in enumerate(image_paths)]
    annotations = [
        {"image_id": index, "id": 0, "caption": f"{word} {index}.\n"}
        for word in ("One", "Two")
        for index in range(len(image_paths))
    ]
    path = Path(directory, "annotations/captions_val2017.json")
    path.write_text(
        json.dumps({"info": {}, "licenses": [], "images": images, "annotations": annotations}, **json_options)
    )
    return path


def create_float_collection(
    uri,
    name,
    rows,
    key=("pk", "VARCHAR"),
    vectors=(("vector", "FLOAT_VECTOR"),),
    width=24,
    index=("FLAT", "COSINE"),
    **fields,
):
    """Create a float-vector collection with a dynamic field, insert `rows`, and return the Milvus client."""
    client = MilvusClient(uri, token=TOKEN or "")
    schema, indexes = client.create_schema(enable_dynamic_field=True), client.prepare_index_params()
    schema.add_field(key[0], DataType[key[1]], is_primary=True, max_length=200)
    for vector_field, type_name in vectors:
        schema.add_field(vector_field, DataType[type_name], dim=width)
        indexes.add_index(vector_field, index[0], metric_type=index[1])
    for field, type_name in fields.items():
        array_options = {"element_type": DataType.VARCHAR, "max_capacity": 9} if type_name == "ARRAY" else {}
        schema.add_field(field, DataType[type_name], max_length=200, **array_options)
    client.create_collection(name, schema=schema, index_params=indexes)
    client.insert(name, rows)
    return client
