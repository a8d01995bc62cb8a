"""Commands that run the HTTP server and the demo."""

import threading
import webbrowser
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import milvus_phh
from milvus_phh.cli import output
from milvus_phh.cli.options import with_config
from milvus_phh.errors import InputError, require_extra

if TYPE_CHECKING:
    from milvus_phh.config import Config

Port = Annotated[int, typer.Option(min=0, max=65_535, help="The port; 0 selects a free port.")]
SERVE_EXTRA_MODULES = ("fastapi", "uvicorn", "python_multipart", "fastapi_offline", "prometheus_client")


@with_config
def run_server(
    config: Config,
    context: typer.Context,
    host: Annotated[
        str, typer.Option(help="The bind address. A non-loopback one requires an API token.")
    ] = "127.0.0.1",
    port: Port = 8000,
    api_token: Annotated[
        str | None, typer.Option(envvar="MILVUS_PHH_API_TOKEN", help="The bearer token that clients must send.")
    ] = None,
    allow_writes: Annotated[bool, typer.Option("--allow-writes", help="Let clients add and delete records.")] = False,
    uploads: Annotated[
        Path | None, typer.Option(help="The directory for uploaded photos. [default: milvus-phh-uploads]")
    ] = None,
    root_path: Annotated[str, typer.Option(help="The path under which a proxy serves it, as in /photos.")] = "",
    access_log: Annotated[bool, typer.Option(help="Print each request's route, status and duration.")] = True,
) -> None:
    """Serve the HTTP API and the search page."""
    require_extra("serve", *SERVE_EXTRA_MODULES)
    from milvus_phh import web

    is_token_from_flag = getattr(context.get_parameter_source("token"), "name", "") == "COMMANDLINE"
    if config.milvus.token and not api_token and (is_token_from_flag or "://" not in config.milvus.uri):
        raise InputError(
            "The Milvus token would not protect this server. To protect it, set MILVUS_PHH_API_TOKEN.\n"
            "Set a Milvus server's token in MILVUS_PHH_TOKEN; Milvus Lite requires no token."
        )
    if access_log:
        web.enable_access_log()
    with milvus_phh.ImageIndex(config=config.with_live_settings(), uploads=uploads) as index:
        if not allow_writes:
            index.require_collection()
        web.serve(
            index,
            host,
            port,
            partial(_print_startup_message, has_api_token=bool(api_token)),
            api_token,
            writes=allow_writes,
            root_path=root_path,
        )


def run_demo(
    folder: Annotated[Path, typer.Option(help="The output directory.")] = Path("milvus-phh-demo"),
    serve: Annotated[bool, typer.Option("--serve", help="Open the search page after indexing.")] = False,
    port: Port = 8000,
) -> None:
    """Generate tagged images, index them and run example searches. Requires no download."""
    if serve:
        require_extra("serve", *SERVE_EXTRA_MODULES)
    from milvus_phh import demo

    output.print_message(
        f"Generating {demo.IMAGE_COUNT} tagged images in {folder}. They are synthetic, not photographs."
    )
    with demo.build_demo_index(folder) as index:
        for title, hits in demo.run_demo_searches(index, folder):
            print(f"\n{title}")
            output.show_hits(hits, as_json=False)
        output.print_message(f"\nThumbnails of these results: {folder / demo.SHEET_FILENAME}")
        output.print_message(
            f"Try another query: milvus-phh search --uri {folder / demo.DATABASE_FILENAME} --tags boat,night"
        )
        if serve:
            from milvus_phh import web

            web.serve(index, "127.0.0.1", port, _open_search_page, None, writes=False)


def _print_startup_message(url: str, *, has_api_token: bool = False) -> None:
    output.print_message(f"Serving on {url} (API documentation: {url}docs). Press Ctrl-C to stop.")
    output.print_message(
        "Authentication is enabled: clients must send the API token."
        if has_api_token
        else "Authentication is disabled: any user on this machine can access the server."
    )


def _open_search_page(url: str) -> None:
    _print_startup_message(url)
    # With some browsers, webbrowser.open blocks until the browser exits.
    threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
