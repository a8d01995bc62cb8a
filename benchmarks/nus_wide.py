"""Convert NUS-WIDE's files to records: python benchmarks/nus_wide.py DIRECTORY nus-wide.parquet [--subset LIST ...]

The files may be at any depth in DIRECTORY. NUS-WIDE-OBJECT and -SCENE have no bag-of-words vectors of their own. For
those, pass the subset's image lists as --subset and its concept list as --concepts.
"""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import batched
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

STRING_LIST = pa.list_(pa.string())
SCHEMA = pa.schema({"id": pa.string(), "tags": STRING_LIST, "labels": STRING_LIST, "bow": pa.list_(pa.int32())})


def to_record_id(path: str) -> str:
    """Return the last directory and the file name of `path`.

    Some images are listed under two directories, and some lists prefix their paths with a drive.
    """
    return "/".join(path.strip().replace("\\", "/").split("/")[-2:])


def read_records(directory: Path, subset_paths: Sequence[Path], concepts_path: Path | None) -> Iterator[dict]:
    """Yield a record for each image listed in `subset_paths`, or for every image if that is empty."""
    paths_by_name = {path.name.lower(): path for path in directory.rglob("*")}

    def find_file(file_name: str) -> Path:
        if file_name.lower() not in paths_by_name:
            raise SystemExit(f"File {file_name} was not found in directory {directory} or its subdirectories.")
        return paths_by_name[file_name.lower()]

    tags = np.array(find_file("TagList1k.txt").read_text(encoding="utf-8").split())
    concepts = (concepts_path or find_file("Concepts81.txt")).read_text(encoding="utf-8").split()
    subset_ids = {to_record_id(line) for path in subset_paths for line in path.read_text(encoding="utf-8").splitlines()}
    file_names = ["Imagelist.txt", "BoW_int.dat", "AllTags1k.txt", *(f"Labels_{concept}.txt" for concept in concepts)]
    with ExitStack() as stack:
        streams = [
            filter(str.strip, stack.enter_context(find_file(name).open(encoding="utf-8"))) for name in file_names
        ]
        for path, word_counts, tag_flags, *label_flags in zip(*streams, strict=True):
            if not subset_paths or to_record_id(path) in subset_ids:
                yield {
                    "id": to_record_id(path),
                    "tags": tags[np.array(tag_flags.split()) == "1"].tolist(),
                    # One label file contains a negative number, so compare with 1 instead of testing for nonzero.
                    "labels": [label for label, flag in zip(concepts, label_flags, strict=True) if flag.strip() == "1"],
                    "bow": np.array(word_counts.split(), np.int32),
                }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("output_path", type=Path)
    parser.add_argument("--subset", type=Path, nargs="+", default=[])
    parser.add_argument("--concepts", type=Path)
    arguments = parser.parse_args()
    records = read_records(arguments.directory, arguments.subset, arguments.concepts)
    with pq.ParquetWriter(arguments.output_path, SCHEMA) as writer:
        for batch in batched(records, 16_384, strict=False):
            writer.write_table(pa.Table.from_pylist(batch, SCHEMA))
