"""Time the ingest of each source type at two sizes: python benchmarks/sources.py DATA [STEP ...]

`buckets` needs AWS_ENDPOINT_URL and credentials for a server on which it may create a bucket.
"""

import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from common import SERVER, generate_blended_records, measure_command, print_row, run_steps, to_matrix
from PIL import ExifTags, Image
from pyarrow.fs import S3FileSystem, copy_files

from milvus_phh import train

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import shards

IMAGE_COUNTS, VECTOR_COUNTS = (500, 5000), (30_000, 300_000)


def time_ingest(label: str, row_count: int, directory: Path, *source_arguments: object) -> None:
    """Time two ingests of a source. They use the encoder saved in `directory`, so training isn't included."""
    flags = "--uri", directory / f"{secrets.token_hex(4)}.db"
    runs = [measure_command("ingest", *source_arguments, *flags, "--encoder", directory / "encoder") for _ in range(2)]
    print_row(label, f"{row_count:,}", f"{runs[0][0]:.1f} s, {runs[0][1]} MB", f"again {runs[1][0]:.1f} s")
    if label == "Folder with EXIF" or (label == ".npy" and row_count < 10**5):
        print_row("`duplicates`", f"{row_count:,}", "{:.1f} s, {} MB".format(*measure_command("duplicates", *flags)))


def write_library(directory: Path, paths: list[Path]) -> Path:
    """Save the images in albums of 100, with EXIF dates and GPS coordinates, and return `directory`."""
    for number, path in enumerate(paths):
        exif = Image.Exif()
        exif[ExifTags.IFD.Exif] = {ExifTags.Base.DateTimeOriginal: f"{2000 + number % 25}:01:02 03:04:05"}
        exif[ExifTags.IFD.GPSInfo] = {1: "N", 2: (40 + number % 997 / 99,), 3: "E", 4: (number % 991 / 49,)}
        (album := directory / f"album{number // 100}").mkdir(parents=True, exist_ok=True)
        Image.open(path).save(album / path.name, exif=exif.tobytes())
    return directory


def iterate_image_sets(data_directory: Path) -> Iterator[tuple[int, Path, list[Path]]]:
    """Yield each of IMAGE_COUNTS, a temporary directory with a trained encoder, and that many image paths."""
    paths = sorted((data_directory / "corel5k/images").glob("*.jpg"))
    encoder = train([{"file": path} for path in paths[::25]], visual="sift")
    for image_count in IMAGE_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            encoder.save(Path(directory, "encoder"))
            yield image_count, Path(directory), paths[:image_count]


def time_image_sources(data_directory: Path) -> None:
    for image_count, directory, paths in iterate_image_sets(data_directory):
        shards.write_hugging_face_parquet(directory / "a.parquet", paths, caption=[path.stem for path in paths])
        shards.write_img2dataset(directory / "tars", paths)
        time_ingest("Parquet with photos", image_count, directory, directory / "a.parquet")
        time_ingest("WebDataset", image_count, directory, directory / "tars")
        time_ingest("COCO", image_count, directory, shards.write_coco(directory / "coco", paths))
        time_ingest("Folder with EXIF", image_count, directory, write_library(directory / "library", paths))


def time_bucket_sources(data_directory: Path) -> None:
    filesystem = S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"], allow_bucket_creation=True)
    for image_count, directory, paths in iterate_image_sets(data_directory):
        write_library(directory / "all/library", paths), shards.write_img2dataset(directory / "all/tars", paths)
        filesystem.create_dir(bucket := f"benchmark{secrets.token_hex(4)}")
        copy_files(str(directory / "all"), bucket, destination_filesystem=filesystem)
        time_ingest("Folder in a bucket", image_count, directory, f"s3://{bucket}/library")
        time_ingest("WebDataset in a bucket", image_count, directory, f"s3://{bucket}/tars")
        filesystem.delete_dir_contents(bucket)


def time_vector_sources(data_directory: Path) -> None:
    encoder = train(next(generate_blended_records(data_directory, 5000, "embedding")))
    for row_count in VECTOR_COUNTS:
        with tempfile.TemporaryDirectory() as directory_name:
            encoder.save((directory := Path(directory_name)) / "encoder")
            vectors = np.vstack(
                [
                    to_matrix(table, "embedding")
                    for table in generate_blended_records(data_directory, row_count, "embedding")
                ]
            )
            if not SERVER:
                np.save(directory / "a.npy", vectors)
                time_ingest(".npy", row_count, directory, directory / "a.npy")
            source_uri, source_collection = SERVER or str(directory / "theirs.db"), f"theirs{row_count}"
            rows = [{"pk": str(n), "vector": vector, "tags": [f"t{n % 99}"]} for n, vector in enumerate(vectors)]
            client = shards.create_float_collection(source_uri, source_collection, rows[:1], width=vectors.shape[1])
            for start in range(1, row_count, 200):
                client.insert(source_collection, rows[start : start + 200])
            os.environ["MILVUS_PHH_FROM_TOKEN"] = os.environ.get("PHH_TEST_TOKEN", "")
            source_arguments = "--from-collection", source_collection, "--from-uri", source_uri
            time_ingest(f"A collection on {'a server' if SERVER else 'Lite'}", row_count, directory, *source_arguments)
            client.drop_collection(source_collection)


if __name__ == "__main__":
    run_steps(__doc__, {"photos": time_image_sources, "buckets": time_bucket_sources, "vectors": time_vector_sources})
