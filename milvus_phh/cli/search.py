"""Commands that search a collection."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from milvus_phh.cli import output
from milvus_phh.cli.options import Filter, Json, Where, WithTag, open_existing_index, parse_filters, with_config
from milvus_phh.cli.values import parse_assignments
from milvus_phh.errors import InputError

if TYPE_CHECKING:
    from milvus_phh.config import Config


@with_config
def search_records(
    config: Config,
    words: Annotated[list[str] | None, typer.Argument(help="The query text, in natural language.")] = None,
    image: Annotated[Path | None, typer.Option(help="A query photo.")] = None,
    tags: Annotated[list[str] | None, typer.Option(help="Query tags, separated by commas.")] = None,
    id: Annotated[str | None, typer.Option(help="The id of a stored record to use as the query.")] = None,
    positive: Annotated[list[str] | None, typer.Option(help="The id of a liked record. Repeatable.")] = None,
    negative: Annotated[list[str] | None, typer.Option(help="The id of a disliked record. Repeatable.")] = None,
    queries: Annotated[str | None, typer.Option(help="Records, each of which is a query.")] = None,
    k: Annotated[int, typer.Option("-k", "--k", help="The number of hits.")] = 10,
    offset: Annotated[int, typer.Option(help="The number of hits to skip.")] = 0,
    exact: Annotated[bool, typer.Option("--exact", help="Rank by cosine similarity to the stored vectors.")] = False,
    min_score: Annotated[float | None, typer.Option(help="The minimum score.")] = None,
    radius: Annotated[int | None, typer.Option(help="The maximum Hamming distance.")] = None,
    candidate_count: Annotated[
        int | None, typer.Option(help="The number of nearest codes to rescore. A larger value raises recall.")
    ] = None,
    group_by: Annotated[str | None, typer.Option(help="A metadata name, to limit the hits with each value.")] = None,
    group_size: Annotated[int | None, typer.Option(help="That limit. [default: 1]")] = None,
    collapse_copies: Annotated[bool, typer.Option("--collapse-copies", help="Show one of each set of copies.")] = False,
    boost: Annotated[
        list[str] | None, typer.Option(help="A number or date with a weight from -1 to 1, as in likes=0.3. Repeatable.")
    ] = None,
    where: Where = None,
    with_tag: WithTag = None,
    filter: Filter = None,
    rerank: Annotated[bool, typer.Option(help="Rescore the nearest codes.")] = True,
    json: Json = False,
) -> None:
    """Find the records that best match any combination of words, tags, and a photo or a stored record."""
    from milvus_phh.pipeline import RowErrorLog
    from milvus_phh.records.tags import parse_tags

    has_query = bool(words) or any(value is not None for value in (image, tags, id, positive, negative))
    if (has_query and queries is not None) or not (has_query or queries is not None or with_tag):
        raise InputError(
            'Search by words, as in "a dog", --image, --id, --positive, --tags or a combination; or by --queries.'
        )
    if any("," in tag for tag in with_tag or ()):
        output.print_message(
            "Note: --with-tag takes one tag, and does not split on commas. Repeat it for several tags."
        )
    filters = parse_filters(where, with_tag, filter)
    options: dict[str, Any] = filters | {"k": k, "offset": offset, "exact": exact, "rerank": rerank}
    options |= {"radius": radius, "min_score": min_score, "candidate_count": candidate_count}
    options |= {"group_by": group_by, "group_size": group_size, "collapse_copies": collapse_copies}
    options |= {"boost": parse_assignments(boost or [])}
    with open_existing_index(config) as index:
        if queries is None:
            query_tags = parse_tags(",".join(tags)) if tags else None
            text = " ".join(words) if words else None
            hits = index.search(
                text=text, image=image, tags=query_tags, id=id, positive=positive, negative=negative, **options
            )
            output.show_parsed_text(hits.parsed)
            output.show_hits(hits, as_json=json)
            output.show_hint(hits.hint)
            if unknown_tags := index.unknown_tags(query_tags or [], **filters):
                output.print_message(f"No record has the tag {unknown_tags}")
            return
        error_log = RowErrorLog(config.run.strict)
        for query, query_hits in index.search_many(queries, error_log=error_log, **options):
            output.show_hits(query_hits, as_json=json, query=query)
    output.exit_on_row_errors(error_log.rejects)


@with_config
def suggest_tags(
    config: Config,
    image: Annotated[Path | None, typer.Option(help="A photo to tag.")] = None,
    id: Annotated[str | None, typer.Option(help="A stored record to tag.")] = None,
    k: Annotated[int, typer.Option("-k", "--k", help="The number of tags.")] = 5,
    where: Where = None,
    with_tag: WithTag = None,
    filter: Filter = None,
    json: Json = False,
) -> None:
    """Suggest tags for a photo from the collection's existing tags."""
    if (image is None) == (id is None):
        raise InputError("Pass exactly one of --image and --id.")
    with open_existing_index(config) as index:
        tags = index.suggest_tags(image=image, id=id, k=k, **parse_filters(where, with_tag, filter))
    if json:
        return output.show_json(tags)
    if not tags:
        return output.print_message("No similar photo has tags to suggest.")
    return print("\n".join(map(output.escape_control_characters, tags)))


@with_config
def list_copies(
    config: Config,
    image: Annotated[Path | None, typer.Option(help="A photo that may be stored already.")] = None,
    id: Annotated[str | None, typer.Option(help="A stored record.")] = None,
    where: Where = None,
    with_tag: WithTag = None,
    filter: Filter = None,
    json: Json = False,
) -> None:
    """List the records that are copies of a photo, even if scaled, cropped, turned or padded."""
    if (image is None) == (id is None):
        raise InputError("Pass exactly one of --image and --id.")
    with open_existing_index(config) as index:
        output.show_hits(index.copies(image=image, id=id, **parse_filters(where, with_tag, filter)), as_json=json)


@with_config
def list_duplicates(
    config: Config,
    sheet: Annotated[
        Path | None, typer.Option(help="A PNG or JPEG file for a contact sheet of the first groups.")
    ] = None,
    where: Where = None,
    with_tag: WithTag = None,
    filter: Filter = None,
    json: Json = False,
) -> None:
    """List groups of near-identical photos. Nothing is deleted."""
    from milvus_phh.contact_sheet import MAX_COLUMNS, MAX_ROWS, get_sheet_format, write_sheet

    if sheet:
        get_sheet_format(sheet)  # Reject an unsupported file type before the search.
    with open_existing_index(config) as index:
        groups = index.duplicates(**parse_filters(where, with_tag, filter))
        for group in groups:
            if json:
                output.show_json({"ids": group})
            else:
                print("\t".join(map(output.escape_control_characters, group)))
        output.print_message(f"Found {output.format_count(len(groups), 'group')} of near-identical photos.")
        if sheet and groups:
            sheet_rows = (
                [(index.get(record_id).file, record_id) for record_id in group[:MAX_COLUMNS]]
                for group in groups[:MAX_ROWS]
            )
            write_sheet([(f"{len(group)} photos", row) for group, row in zip(groups, sheet_rows, strict=False)], sheet)
            output.print_message(f"Wrote a contact sheet of the first {min(len(groups), MAX_ROWS)} to {sheet}.")
