import os
import re
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from commands import build_command
from playwright.sync_api import expect, sync_playwright

from milvus_phh import ImageIndex

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
expect.set_options(timeout=30_000)


@pytest.fixture
def browser():
    """Chromium, in which photos.test is a name for the loopback address."""
    if not (CHROMIUM or os.environ.get("CI")):
        pytest.skip("no Chromium")
    arguments = ["--disable-background-networking", "--host-resolver-rules=MAP photos.test 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=arguments)


@pytest.fixture(scope="session")
def database_path(tmp_path_factory, image_directory):
    path = tmp_path_factory.mktemp("web") / "photos.db"
    markup = '<img src=x onerror="window.broken=1">'
    with ImageIndex(path) as index:
        index.ingest(image_directory, visual="sift")
        index.ingest([{"id": markup, "tags": ["boat", "sea", markup], markup: markup}])
    return path


@contextmanager
def run_server(*cli_flags, **environment):
    """Run `milvus-phh serve` on a free port, and yield its URL."""
    has_api_token = "--api-token" in cli_flags or "MILVUS_PHH_API_TOKEN" in environment
    arguments = build_command("serve", "--port", 0, *cli_flags)
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as server:
        try:
            url = re.search(r"http://\S+/", server.stderr.readline())[0]
            assert server.stderr.readline().startswith(
                "Authentication is enabled" if has_api_token else "Authentication is disabled"
            )
            yield url
        finally:
            server.terminate()
        assert "Traceback" not in server.stderr.read()


@pytest.fixture
def server_factory(database_path):
    """Copy the database to the working directory, and return `run_server`."""
    shutil.copy(database_path, "milvus-phh.db")
    return run_server
