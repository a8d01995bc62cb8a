"""Commands that change or describe a collection."""

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import milvus_phh
from milvus_phh.cli import output
from milvus_phh.cli.options import FromToken, FromUri, Json, open_existing_index, read_source_collection, with_config
from milvus_phh.errors import InputError

if TYPE_CHECKING:
    from milvus_phh.config import Config

MAX_RECALL_ROW_COUNT = 250_000  # Measuring recall reads every vector, which makes `info` too slow above this size.


@with_config
def ingest_records(
    config: Config,
    records: Annotated[str | None, typer.Argument(help="A folder of photos, or tables and shards.")] = None,
    from_collection: Annotated[str | None, typer.Option(help="A source Milvus collection of float vectors.")] = None,
    from_uri: FromUri = None,
    from_token: FromToken = None,
    ignore_metric: Annotated[
        bool, typer.Option("--ignore-metric", help="Copy the source even if its metric's order isn't the cosine's.")
    ] = False,
    encoder: Annotated[
        Path | None, typer.Option(help="An encoder file. If omitted, a new collection trains its own.")
    ] = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Delete records removed from the source folder or collection.")
    ] = False,
) -> None:
    """Store records in Milvus. A record whose id is already stored is updated."""
    if (records is None) == (from_collection is None) or (records and from_uri):
        raise InputError("Pass either RECORDS or --from-collection. --from-uri applies only to --from-collection.")
    if records:
        source = config.read(records)
    else:
        source = read_source_collection(
            config, from_collection or "", from_uri, from_token, ignore_metric=ignore_metric
        )
        metric = source.source.describe_index(source.source.read_mapping(source.read_options)).metric
        output.print_message(f"The source's metric is {metric or 'not set'}. milvus-phh ranks by the cosine.")
    with milvus_phh.ImageIndex(config=config, encoder=milvus_phh.Encoder.load(encoder) if encoder else None) as index:
        summary, info = index.ingest(source, prune=prune), index.info()
    counts = {"unchanged": summary.unchanged, "removed": summary.removed, "repeated": len(summary.repeats)}
    count_details = "".join(f", {count:,} {label}" for label, count in counts.items() if count)
    output.print_message(
        f"Stored {output.format_count(summary.stored, 'record')}{count_details}. "
        f"{info.collection!r} now has {info.rows:,}."
    )
    if summary.untagged:
        output.print_message(f"{summary.untagged:,} of them have no tags.")
    if summary.blank:
        output.print_message(
            f"{summary.blank:,} blank (no photo or learned tag): searchable only by their own tags and titles."
        )
    if info.advice:
        output.print_message(info.advice)
    output.exit_on_row_errors(summary.rejects)


@with_config
def swap_encoder(
    config: Config,
    records: Annotated[str | None, typer.Argument(help="Required only if the collection stores no features.")] = None,
    rollback: Annotated[bool, typer.Option("--rollback", help="Restore the codes from before the last swap.")] = False,
    yes: Annotated[
        bool, typer.Option("--yes", help="Skip confirmation, even if search quality drops sharply.")
    ] = False,
) -> None:
    """Retrain with the configured hasher, and switch to its codes while the collection is in use."""

    def confirm_swap() -> bool:
        return yes or not (sys.stdin.isatty() and sys.stderr.isatty()) or typer.confirm("Swap anyway?", err=True)

    with milvus_phh.ImageIndex(config=config) as index:
        swap_result, info = index.swap(records, rollback=rollback, confirm=confirm_swap), index.info()
        config_differences = config.get_training_config().describe_differences(index.encoder.header) if rollback else []
    encoder_description = f"{info.hasher} with {info.bits} bits ({swap_result.after})"
    if swap_result.switched:
        output.print_message(
            f"Switched {output.format_count(info.rows, 'record')} to {encoder_description}. "
            "To undo, run `swap --rollback`."
        )
    else:
        output.print_message(
            f"Nothing to change: these settings and records produce the current encoder, {encoder_description}."
        )
    if config_differences:
        output.print_message(
            f"Revert your settings before the next ingest: the collection's {', its '.join(config_differences)}."
        )
    output.exit_on_row_errors(swap_result.rejects)


@with_config
def show_info(config: Config, json: Json = False) -> None:
    """Describe a collection: its recall and size relative to float vectors, and whether to retrain it."""
    with open_existing_index(config) as index:
        info = index.info(recall=len(index) <= MAX_RECALL_ROW_COUNT)
    if json:
        return output.show_json(info)
    values = dataclasses.asdict(info) | {"recall": None}
    if info.recall:
        values |= {"recall@10": f"{info.recall.default:.2f}", "exact recall@10": f"{info.recall.exact:.2f}"}
    elif info.float_bytes and info.store_features:
        values["recall@10"] = "`milvus-phh evaluate` measures it"
    rows = [(name.replace("_", " "), value) for name, value in values.items() if value is not None]
    return output.show_table(rows[0], rows[1:])
