"""Detects collisions of path-derived ids.

Cameras reuse file names, so an image whose id is its relative path must not overwrite a different image's record.
"""

import filecmp
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from milvus_phh.encoding.encoder import Encoder
from milvus_phh.records import Batch, packed
from milvus_phh.records.batch import RowErrors
from milvus_phh.records.locations import Location, is_file, parse_location
from milvus_phh.store import Generation

MIN_SAME_IMAGE_COSINE = 0.92
"""Two centered vectors with at least this cosine are considered to come from the same image."""
COLLISION_REMEDY = (
    "Ingest the parent directory to give this photo a longer id, set its id explicitly, or delete the other record"
)


def get_reassigned_id_mask(incoming: Batch, stored: Batch, directory: Location | None) -> NDArray[np.bool_]:
    """Return a mask of the rows whose stored record belongs to a different file under `directory`.

    Ingesting `directory` gives that other file a longer id, so the incoming row may take over its current id.
    """
    changed_rows = np.flatnonzero(stored.get_valid_mask("file") & ~stored.compare_rows(incoming, "file")).tolist()
    return incoming.make_mask(
        row for row in changed_rows if directory in parse_location(stored["file"][row].as_py()).parents
    )


def find_image_collisions(
    live: Generation, incoming: Batch, encoded: Batch, stored: Batch, check_mask: NDArray[np.bool_]
) -> RowErrors:
    """Return an error for each row that would overwrite the record of a different image.

    Args:
        live: The generation being written.
        incoming: The rows as the caller supplied them.
        encoded: The same rows, merged with `stored` and encoded.
        stored: The existing record for each row's id.
        check_mask: The rows to check.
    """
    errors, path_changed_mask = {}, check_mask & stored.get_valid_mask("file") & ~stored.compare_rows(encoded, "file")
    stored_codes = live.fetch_rows(stored.set_null("id", ~path_changed_mask)["id"].to_pylist(), ["payload"])
    for row in np.flatnonzero(path_changed_mask & stored_codes.get_valid_mask("payload")).tolist():
        old_file, new_file = stored["file"][row].as_py(), encoded["file"][row].as_py()
        is_same_container = packed.get_container_path(old_file) == packed.get_container_path(new_file)
        if is_same_container or _has_same_content(old_file, new_file):
            continue
        is_same_image = _compare_vectors(live.encoder, encoded.slice(row, row + 1), stored_codes.slice(row, row + 1))
        if is_same_image is None:  # without vectors, accept only what appears to be a moved file
            is_retagged = stored["tags"][row] != incoming["tags"][row]
            is_same_image = not _is_existing_file(old_file) and not (is_retagged and _is_existing_file(new_file))
        if not is_same_image:
            errors[row] = "id", f"is taken by another photo, {old_file}. {COLLISION_REMEDY}"
    return errors


def find_vector_collisions(incoming: Batch, stored: Batch, other_source_mask: NDArray[np.bool_]) -> RowErrors:
    """Return an error for each row without an image that would overwrite a different vector from another source.

    Like images, vector files in different directories can have the same name, and so the same derived ids.
    """
    collision_mask = (
        other_source_mask
        & stored.get_valid_mask("id")
        & ~incoming.get_valid_mask("file")
        & ~incoming.compare_rows(stored, "own_digest")
    )
    reason = "is taken by another file's vector. Rename this file, or delete the other file's records"
    return dict.fromkeys(np.flatnonzero(collision_mask).tolist(), ("id", reason))


def _is_existing_file(file: str) -> bool:
    """Return whether `file` exists or, for a packed image, whether its shard does."""
    return is_file(parse_location(packed.get_container_path(file)))


def _compare_vectors(encoder: Encoder, first_row: Batch, second_row: Batch) -> bool | None:
    """Return whether two encoded rows show the same image, or None if neither has an extracted vector."""
    visual, rescorer = encoder.featurizer.visual, encoder.rescorer
    if not (visual and visual.extractor and rescorer):
        return None
    first_vector, second_vector = (
        rescorer.decode_centered(row.to_byte_matrix("code"), row.to_byte_matrix("payload"))[0]
        for row in (first_row, second_row)
    )
    if not (first_vector.any() or second_vector.any()):
        return None
    return bool(rescorer.convert_to_cosines(first_vector @ second_vector) >= MIN_SAME_IMAGE_COSINE)


def _has_same_content(first_file: str, second_file: str) -> bool:
    if digest := packed.parse_digest(first_file):
        return digest == packed.parse_digest(second_file)
    with suppress(OSError):
        return filecmp.cmp(first_file, second_file, shallow=False)
    return False
