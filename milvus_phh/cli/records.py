"""Commands that list, edit and remove stored records."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import milvus_phh
from milvus_phh.cli import output
from milvus_phh.cli.options import Filter, Json, Where, WithTag, open_existing_index, parse_filters, with_config
from milvus_phh.cli.values import parse_assignments
from milvus_phh.errors import InputError

if TYPE_CHECKING:
    from milvus_phh.config import Config

ID_HINT = "Pass ids exactly as `search` prints them."


@with_config
def list_records(
    config: Config, where: Where = None, with_tag: WithTag = None, filter: Filter = None, json: Json = False
) -> None:
    """List the id and tags, tab-separated, of all records or of those that match the filters."""
    with open_existing_index(config) as index:
        hit, filters = None, parse_filters(where, with_tag, filter)
        for hit in index.scan(**filters):
            if json:
                output.show_json(hit)
            else:
                print("\t".join(map(output.escape_control_characters, (hit.id, ", ".join(hit.tags)))))
        if hit is None:
            output.show_hint(index.get_filter_hint(**filters))


@with_config
def update_records(
    config: Config,
    id: Annotated[str | None, typer.Argument(help="The record's id. Without it, the filters select records.")] = None,
    tags: Annotated[list[str] | None, typer.Option(help='All its tags, separated by commas; "" for none.')] = None,
    add_tags: Annotated[list[str] | None, typer.Option(help="Tags to add, separated by commas.")] = None,
    remove_tags: Annotated[list[str] | None, typer.Option(help="Tags to remove, separated by commas.")] = None,
    title: Annotated[str | None, typer.Option(help='Its title; "" for none.')] = None,
    set: Annotated[list[str] | None, typer.Option(help="Metadata, as name=value; name= removes it.")] = None,
    where: Where = None,
    with_tag: WithTag = None,
    filter: Filter = None,
    json: Json = False,
) -> None:
    """Change the tags, title or metadata of one record, or of all that match the filters. The rest is unchanged."""
    filters = parse_filters(where, with_tag, filter)
    if (id is None) != any((*filters.values(), id is None and config.milvus.scope)):
        raise InputError("Pass either an id, or --where, --with-tag or --filter.")
    if id is None or add_tags or remove_tags:
        if tags or title is not None:
            raise InputError("--tags and --title change one record, and don't go with --add-tags or --remove-tags.")
        with open_existing_index(config) as index:
            if id is not None:
                filters["where"] = {"id": index.get(id).id}
            changed_count = index.update_many(
                add_tags=",".join(add_tags or ()),
                remove_tags=",".join(remove_tags or ()),
                metadata=parse_assignments(set or []),
                **filters,
            )
            if not changed_count:
                output.show_hint(index.get_filter_hint(**filters))
        return _show_changed_count(changed_count, as_json=json)
    field_values = {
        "tags": ",".join(tags) if tags else None,
        "title": title,
        "metadata": parse_assignments(set) if set else None,
    }
    changes: dict[str, Any] = {name: value for name, value in field_values.items() if value is not None}
    if not changes:
        raise InputError("No changes specified. Pass --tags, --add-tags, --remove-tags, --title or --set.")
    with open_existing_index(config) as index:
        updated_record = index.update(id, **changes)
    return output.show_json(updated_record) if json else output.print_message(f"Updated {updated_record.id}.")


@with_config
def rename_tag(
    config: Config,
    old: Annotated[str, typer.Argument(help="The tag to replace.")],
    new: Annotated[str, typer.Argument(help="Its new name.")],
    where: Where = None,
    with_tag: WithTag = None,
    filter: Filter = None,
    json: Json = False,
) -> None:
    """Rename a tag in every record that has it."""
    filters = parse_filters(where, with_tag, filter)
    with open_existing_index(config) as index:
        changed_count = index.rename_tag(old, new, **filters)
        if not changed_count and (unknown_tag := index.unknown_tags([old], **filters)):
            output.print_message(f"No record has the tag {unknown_tag}")
    _show_changed_count(changed_count, as_json=json)


def _show_changed_count(changed_count: int, *, as_json: bool) -> None:
    if as_json:
        output.show_json({"updated": changed_count})
    else:
        output.print_message(f"Updated {output.format_count(changed_count, 'record')}.")


@with_config
def show_vectors(config: Config, ids: Annotated[list[str], typer.Argument(help="The records' ids.")]) -> None:
    """Print each record's id and stored vector, as a line of JSON."""
    with open_existing_index(config) as index:
        for record_id, vector in zip(ids, index.get_vectors(ids).tolist(), strict=True):
            output.show_json({"id": record_id, "vector": vector})


@with_config
def delete_records(
    config: Config,
    ids: Annotated[list[str] | None, typer.Argument(help="The ids to delete.")] = None,
    where: Where = None,
    with_tag: WithTag = None,
    filter: Filter = None,
) -> None:
    """Delete records by id, or all that match the filters."""
    with open_existing_index(config) as index:
        filters = parse_filters(where, with_tag, filter)
        deleted_count = index.delete(ids or None, **filters)
        if not deleted_count:
            output.show_hint(index.get_filter_hint(**filters))
    missing_count = len(set(ids)) - deleted_count if ids else 0
    output.print_message(
        f"Deleted {output.format_count(deleted_count, 'record')}"
        + (f"; {missing_count:,} not found. {ID_HINT}" if missing_count else ".")
    )


@with_config
def export_collection(config: Config, file: Annotated[Path, typer.Argument(help="A Parquet file to write.")]) -> None:
    """Write the collection to one file, from which `ingest` restores it without a model."""
    from milvus_phh.pipeline import RowErrorLog

    error_log = RowErrorLog(config.run.strict)
    with open_existing_index(config) as index:
        record_count = index.export(file, error_log=error_log)
    output.print_message(f"Exported {output.format_count(record_count, 'record')} to {file}.")
    output.exit_on_row_errors(error_log.rejects, "incomplete")


@with_config
def drop_collection(
    config: Config, yes: Annotated[bool, typer.Option("--yes", help="Skip confirmation.")] = False
) -> None:
    """Delete the collection and its uploads. Other photo files are not affected."""
    with milvus_phh.ImageIndex(config=config) as index:
        quoted_name, row_count = repr(config.milvus.collection), len(index)
        if not (existed := index.info().fingerprint is not None) and not yes:
            index.require_collection()
        if not yes:
            prompt = f"Drop {quoted_name}, with its {output.format_count(row_count, 'record')} and their uploads?"
            typer.confirm(prompt, abort=True, err=True)
        index.drop()
    output.print_message(f"Dropped {quoted_name}." if existed else f"There was no collection {quoted_name} to drop.")
