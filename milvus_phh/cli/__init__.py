"""The command-line wrapper of the Python API. Commands import heavy modules lazily, so that --help is fast."""

import gc
import io
import logging
import os
import signal
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from milvus_phh import progress
from milvus_phh.cli import analysis, collections, encoders, evaluation, output, records, search, serving
from milvus_phh.errors import PHHError, convert_os_errors

app = typer.Typer(
    help="Search photos by short binary codes, learned from their visual content and tags.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # Pretty tracebacks print local variables, which may hold a token.
    rich_markup_mode=None,
)
COMMANDS = {
    "demo": serving.run_demo,
    "ingest": collections.ingest_records,
    "search": search.search_records,
    "suggest": search.suggest_tags,
    "copies": search.list_copies,
    "list": records.list_records,
    "update": records.update_records,
    "rename-tag": records.rename_tag,
    "vectors": records.show_vectors,
    "delete": records.delete_records,
    "export": records.export_collection,
    "drop": records.drop_collection,
    "info": collections.show_info,
    "swap": collections.swap_encoder,
    "duplicates": search.list_duplicates,
    "serve": serving.run_server,
    "train": encoders.train_encoder,
    "encode": encoders.encode_records,
    "evaluate": evaluation.run_evaluation,
    "explain": analysis.explain_codes,
}
for command_name, command in COMMANDS.items():
    app.command(command_name)(command)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"milvus-phh {version('milvus-phh')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    os.umask(0o077)  # Every output file contains private data about the user's images.
    sys.stderr = sys.stderr or Path(os.devnull).open("w")  # noqa: SIM115 (None if the descriptor is closed)
    logger = logging.getLogger("milvus_phh")
    logger.addHandler(output.MessageHandler())
    logger.propagate = False
    warnings.filterwarnings("ignore", module="PIL")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal's encoding may not support every tag.
    # Raise SystemExit on SIGTERM, so that cleanup code runs as it does after Ctrl-C.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    if sys.stderr.isatty():
        progress.enable_progress_bars()
    try:
        with convert_os_errors():
            app()
    except PHHError as error:
        output.exit_with_error(str(error))
    finally:
        if "torch" not in sys.modules:  # Torch's compiler would report frozen objects as leaks.
            gc.freeze()  # Skip the final garbage collection, which takes 20% of a short command's time.
