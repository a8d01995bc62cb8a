"""Resolves id collisions between the rows of data set shards, which may repeat keys, ids and images.

A row whose id already belongs to another shard row is stored under an alternate id.
"""

from contextlib import suppress
from posixpath import basename

import pyarrow as pa

from milvus_phh.records import Batch, packed
from milvus_phh.store import Generation

_STORED_COLUMNS = ["id", "file", "title", "metadata", "version"]


def assign_unused_ids(live: Generation, rows: Batch) -> Batch:
    """Give each row its original id or, if another row has that, its alternate id.

    Returns:
        `rows` with the assigned `id`, the original id in `own_id`, and in `seen_version` the version of the stored
        record that the row will replace, if any.
    """
    rows = rows if "own_id" in rows else rows.with_columns(own_id=rows["id"])
    original_ids, files = rows["own_id"].to_pylist(), rows["file"].to_pylist()
    alternate_ids = list(map(packed.derive_alternate_id, original_ids, files, strict=True))
    stored = live.fetch_rows(original_ids, _STORED_COLUMNS)
    alternate_versions = live.fetch_rows(alternate_ids, ["version"])["version"].to_pylist()
    stored_files, stored_versions = stored["file"].to_pylist(), stored["version"].to_pylist()
    same_metadata_mask, assigned_ids, assignments = rows.compare_rows(stored, "title", "metadata"), set[str](), []
    for row, original_id in enumerate(original_ids):
        use_alternate = alternate_ids[row] != original_id and (
            original_id in assigned_ids
            or alternate_versions[row]
            or _conflicts_with_readable_shard_row(stored_files[row], files[row], same_metadata_mask[row])
        )
        assignments.append(
            (alternate_ids[row], alternate_versions[row]) if use_alternate else (original_id, stored_versions[row])
        )
        assigned_ids.add(assignments[-1][0])
    ids, versions = ([assignment[index] for assignment in assignments] for index in (0, 1))
    return rows.with_columns(id=pa.array(ids, pa.string()), seen_version=pa.array(versions, pa.int64()))


def _conflicts_with_readable_shard_row(stored_file: str | None, new_file: str, has_same_metadata: bool) -> bool:
    """Return whether the stored image is still in its shard, and is not the same row in a copy of the data set."""
    if not (stored_file and packed.parse_digest(stored_file)) or basename(stored_file) == basename(new_file):
        return False
    if (
        has_same_metadata
        and packed.parse_digest(stored_file) == packed.parse_digest(new_file)
        and packed.get_container_path(stored_file) != packed.get_container_path(new_file)
    ):
        return False
    with suppress(OSError, ValueError):
        return bool(packed.read_packed_image(stored_file))
    return False
