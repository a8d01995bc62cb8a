"""Options shared by commands. A flag overrides the environment, which overrides the config file."""

import functools
import inspect
from annotationlib import Format
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import milvus_phh
from milvus_phh.cli.values import parse_assignments, parse_conditions

if TYPE_CHECKING:
    from milvus_phh import records
    from milvus_phh.config import Config
    from milvus_phh.index import ImageIndex

Records = Annotated[str, typer.Argument(help="A folder of photos, or tables and shards: Parquet, JSON, CSV, tar, npy.")]
FromUri = Annotated[str | None, typer.Option(help="The source collection's URI. [default: --uri]")]
FromToken = Annotated[str | None, typer.Option(envvar="MILVUS_PHH_FROM_TOKEN", help="The token for --from-uri.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Where = Annotated[
    list[str] | None,
    typer.Option(help="A condition, as in user=u1 or 'year>=2019'; or JSON, which allows $or. Repeatable."),
]
WithTag = Annotated[list[str] | None, typer.Option(help="A tag that records must have. Repeatable.")]
Filter = Annotated[str | None, typer.Option(help="A Milvus expression, as in 'metadata[\"year\"] > 2020'.")]

# Option name -> (value type, config section, config key, help text).
_SHARED_OPTIONS: dict[str, tuple[type, str, str, str]] = {
    "uri": (str, "milvus", "uri", "A file ending in .db, or a Milvus server. [default: milvus-phh.db]"),
    "collection": (str, "milvus", "collection", "The collection's name. [default: photos]"),
    "token": (str, "milvus", "token", "The Milvus token. Flags are visible to other users, so prefer the environment."),
    "scope": (list[str], "milvus", "scope", "Restrict the command to one owner's records, as in user=u1."),
    "hasher": (
        str,
        "hasher",
        "name",
        "phh (default), phh-paper, phh-w, ssh, sh, shs, hsh, lsh, e2lsh, itq, cca-itq or rbm.",
    ),
    "bits": (
        int,
        "hasher",
        "bits",
        "The code length, from 1 to 1,024. [default: 1,024 for phh on embeddings, else 256]",
    ),
    "seed": (int, "hasher", "seed", "The seed for training. [default: 0]"),
    "visual": (str, "features", "visual", "A vision model's name or folder, sift, none, or embedding or bow."),
    "strict": (bool, "run", "strict", "Stop at the first invalid row."),
    "scheduler": (str, "run", "scheduler", "Run on the Dask cluster at this address."),
}


def with_config(command: Callable[..., None]) -> Callable[..., None]:
    """Add the shared options to `command`, and pass their values as a Config in its first parameter."""
    command_parameters = list(inspect.signature(command, annotation_format=Format.FORWARDREF).parameters.values())[1:]
    shared_options = {
        name: spec
        for name, spec in _SHARED_OPTIONS.items()
        if name not in {parameter.name for parameter in command_parameters}
    }

    @functools.wraps(command)
    def run_command(config: Path | None, **arguments: Any) -> None:
        from milvus_phh.config import DEFAULT_PATH, Config

        overrides: dict[str, dict[str, Any]] = {}
        for name, (_, section, key, _) in shared_options.items():
            overrides.setdefault(section, {})[key] = arguments.pop(name)
        overrides["milvus"]["scope"] = parse_assignments(scope) if (scope := overrides["milvus"]["scope"]) else None
        command(Config.load(config or (DEFAULT_PATH if DEFAULT_PATH.exists() else None), **overrides), **arguments)

    shared_parameters = [
        _build_option_parameter("config", Path, "The config file. [default: milvus-phh.toml, if it exists]")
    ]
    shared_parameters += [
        _build_option_parameter(name, value_type, help_text)
        for name, (value_type, _, _, help_text) in shared_options.items()
    ]
    run_command.__signature__ = inspect.Signature(command_parameters + shared_parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {
        parameter.name: parameter.annotation for parameter in command_parameters + shared_parameters
    }
    return run_command


@contextmanager
def open_existing_index(config: Config) -> Iterator[ImageIndex]:
    """Open the configured index, and raise an error if its collection does not exist."""
    with milvus_phh.ImageIndex(config=config) as index:
        index.require_collection()
        yield index


def read_source_collection(
    config: Config, name: str, uri: str | None, token: str | None, *, ignore_metric: bool = False
) -> records.Records:
    """Read collection `name`. The configured token and TLS settings are used only for the configured URI."""
    milvus_config, read_options = config.milvus, config.records.model_dump(exclude={"encoding"})
    if token is None and milvus_config.token and uri in (None, milvus_config.uri):
        token = milvus_config.token.get_secret_value()
    tls = (
        dict(milvus_config.tls)
        if (uri or milvus_config.uri).startswith("https://") and uri in (None, milvus_config.uri)
        else None
    )
    return milvus_phh.read_collection(
        name,
        uri or milvus_config.uri,
        token=token,
        timeout=milvus_config.timeout,
        tls=tls,
        ignore_metric=ignore_metric,
        **read_options,
    )


def parse_filters(where: list[str] | None, with_tag: list[str] | None, filter: str | None) -> dict[str, Any]:
    """Return the values of the filter options as the keyword arguments that ImageIndex takes."""
    return {"where": parse_conditions(where), "with_tags": with_tag, "filter": filter}


def _build_option_parameter(name: str, value_type: type, help_text: str) -> inspect.Parameter:
    """Build the signature parameter from which Typer creates the flag `--name` and its environment variable."""
    option = typer.Option(
        help=help_text, envvar=f"MILVUS_PHH_{name.upper()}", show_envvar=name == "token", show_default=False
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[value_type | None, option]
    )
