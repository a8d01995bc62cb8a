"""The endpoints that require --allow-writes. Each route's `name` determines its public OpenAPI operation id."""

import tempfile
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Request
from fastapi.responses import StreamingResponse

from milvus_phh.errors import InputError
from milvus_phh.records import read_records
from milvus_phh.search.hits import Hit
from milvus_phh.web import schemas
from milvus_phh.web.scope import Index

ID_EXAMPLES: dict[str, Any] = {"added": {"value": ["example"]}}
ATTACHMENT_HEADERS = {"content-disposition": 'attachment; filename="export.parquet"'}
PARQUET_MEDIA_TYPE = "application/vnd.apache.parquet"


async def _require_write_permission(request: Request) -> None:
    if not request.app.state.writes:
        raise HTTPException(403, "Writes are disabled. Start the server with --allow-writes.")


router = APIRouter(dependencies=[Depends(_require_write_permission)])


@router.post("/records", name="add")
def add_records(index: Index, request: schemas.Add) -> schemas.Added:
    """Add or replace records. If any record is invalid, none is stored."""
    for record in request.records:
        if expected_input := index.describe_expected_input(
            file=bool(record.image), embedding=bool(record.embedding), bow=bool(record.bow)
        ):
            raise InputError(
                f"Record {str(record.id)[:80]!r} is invalid: this collection accepts only {expected_input}."
            )
    summary = index.ingest(read_records([record.to_dict() for record in request.records]), strict=True)
    return schemas.Added(stored=summary.stored, unchanged=summary.unchanged, blank=summary.blank)


@router.patch("/records", name="update")
def update_record(index: Index, id: schemas.Id, changes: schemas.Update) -> Hit:
    """Change a record's tags, title or some of its metadata."""
    return index.update(id, **changes.model_dump(exclude_unset=True))


@router.post("/update", name="update_selected")
def update_matching_records(index: Index, changes: schemas.BulkUpdate) -> dict[str, int]:
    """Add and remove tags, and set metadata, in all the records that match the filters."""
    return {"updated": index.update_many(**dict(changes))}


@router.post("/rename-tag", name="rename_tag")
def rename_tag(index: Index, request: schemas.TagRename) -> dict[str, int]:
    return {"updated": index.rename_tag(**dict(request))}


@router.delete("/records", name="delete")
def delete_records(
    index: Index, id: Annotated[list[str], Query(max_length=schemas.MAX_RECORDS, openapi_examples=ID_EXAMPLES)]
) -> dict[str, int]:
    return {"deleted": index.delete(id)}


@router.post("/delete", name="delete_selected")
def delete_matching_records(index: Index, filters: schemas.Deletion) -> dict[str, int]:
    """Delete all the records that match the filters."""
    return {"deleted": index.delete(**dict(filters))}


@router.get(
    "/export", name="export", response_class=StreamingResponse, responses={200: {"content": {PARQUET_MEDIA_TYPE: {}}}}
)
def export_collection(index: Index) -> StreamingResponse:
    """Export a Parquet file that `ingest` can restore.

    It contains the original uploads, so it requires --allow-writes.
    """
    with tempfile.TemporaryDirectory(prefix="milvus-phh-") as directory:
        index.export(path := Path(directory, "export.parquet"))
        file = path.open("rb")  # The open file remains readable after the directory is deleted.
    return StreamingResponse(
        iter(lambda: file.read(2**20), b""), media_type=PARQUET_MEDIA_TYPE, headers=ATTACHMENT_HEADERS
    )


@router.delete("/collection", name="drop")
def drop_collection(
    index: Index, name: Annotated[str, Query(description="The collection's name, to confirm.")]
) -> dict[str, str]:
    """Delete the collection and its uploads."""
    if name != index.config.milvus.collection:
        raise InputError(f"name={name[:80]!r} does not match the collection's name, so nothing was dropped.")
    index.drop()
    return {"dropped": name}
