"""Commands that create and apply encoder files, without connecting to Milvus."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from milvus_phh import progress
from milvus_phh.cli import output
from milvus_phh.cli.options import Records, with_config
from milvus_phh.errors import InputError

if TYPE_CHECKING:
    from milvus_phh.config import Config


@with_config
def train_encoder(
    config: Config, records: Records, out: Annotated[Path, typer.Option(help="The file to write.")]
) -> None:
    """Train an encoder on records, and save it."""
    from milvus_phh.encoding.trainer import train_with_log
    from milvus_phh.files import write_atomically
    from milvus_phh.pipeline import RowErrorLog

    error_log = RowErrorLog(config.run.strict)
    _validate_output_path(out, records)
    with write_atomically(out) as file:
        encoder = train_with_log(
            config.read(records),
            config.get_training_config(),
            config.create_embedder_client(),
            error_log,
            config.run.scheduler,
        )
        file.write(encoder.to_bytes())
    header = encoder.header
    output.print_message(
        f"Trained {header.hasher} with {encoder.bits} bits "
        f"on {output.format_count(header.trained_rows, 'record')}: {out}"
    )
    output.exit_on_row_errors(error_log.rejects)


@with_config
def encode_records(
    config: Config,
    records: Records,
    encoder: Annotated[Path, typer.Option(help="An encoder file created by `train`.")],
    out: Annotated[Path, typer.Option(help="The Parquet file to write, with the columns id, code and blank.")],
) -> None:
    """Write each record's code, in input order."""
    import pyarrow.parquet as pq

    from milvus_phh.encoding.encoder import CODES_SCHEMA, Encoder
    from milvus_phh.files import write_atomically
    from milvus_phh.pipeline import RowErrorLog, create_runner

    loaded_encoder = Encoder.load(encoder).with_embedder(config.create_embedder_client())
    source, error_log = config.read(records), RowErrorLog(config.run.strict)
    _validate_output_path(out, records, encoder)
    row_count = blank_count = 0
    with (
        create_runner(config.run.scheduler) as runner,
        write_atomically(out) as file,
        pq.ParquetWriter(file, CODES_SCHEMA, use_dictionary=False) as writer,
        progress.track_progress("Encoding") as update_progress,
    ):
        for batch in loaded_encoder.encode_batches(source, runner, error_log):
            writer.write_batch(batch)
            update_progress(row_count := row_count + len(batch))
            blank_count += batch["blank"].true_count
    output.print_message(f"Encoded {output.format_count(row_count, 'record')}, {blank_count:,} of them blank: {out}")
    output.exit_on_row_errors(error_log.rejects)


def _validate_output_path(output_path: Path, *input_paths: str | Path) -> None:
    if any(output_path.resolve() == Path(path).resolve() for path in input_paths):
        raise InputError(f"--out {output_path} is also an input file, and would be overwritten. Choose another path.")
