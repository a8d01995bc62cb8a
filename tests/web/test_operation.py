"""What an operator and a site's backend need: batches, bulk edits, metrics, the access log and a reverse proxy."""

import base64
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

API_TOKEN = "a-token-that-is-long-enough"
NGINX_CONFIG = """
daemon off; pid nginx.pid; error_log stderr; master_process off;
events {{}}
http {{
    access_log off; client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path unused; uwsgi_temp_path unused; scgi_temp_path unused;
    server {{ listen 127.0.0.1:{port}; location /photos/ {{ proxy_pass {upstream}; }} }}
}}
"""


def test_batch_and_edits_match_single_requests(server_factory, image_directory):
    image = base64.b64encode((image_directory / "003.jpg").read_bytes()).decode()
    with server_factory("--allow-writes") as url, httpx2.Client(base_url=url, timeout=60) as client:
        queries = [
            {"text": "boat", "group_by": "year", "boost": {"year": 0.5}},
            {"positive": ["001.jpg", {"image": image}], "negative": ["002.jpg"], "collapse_copies": True, "k": 60},
            *[{"image": image, "k": 3}] * 3,
        ]
        results = client.post("search/batch", json={"queries": queries}).json()["results"]
        assert results == [client.post("search", json=query).json() for query in queries]
        assert not {"001.jpg", "002.jpg", "003.jpg"} & {hit["id"] for hit in results[1]["hits"]}
        response = client.post("search/batch", json={"queries": [queries[0], {"id": "none"}]})
        assert (response.status_code, response.json()["detail"][:10]) == (404, "queries.1:")
        assert client.post("search/batch", json={"queries": [{"id": "a", "k": 10_000}] * 11}).status_code == 422

        count = len(client.post("list", json={"with_tags": ["boat"]}).json()["records"])
        assert client.post("rename-tag", json={"old": "boat", "new": "ship"}).json() == {"updated": count}
        assert client.post("update", json={"with_tags": ["ship"], "add_tags": ["x"]}).json() == {"updated": count}
        assert client.post("update", json={"add_tags": ["x"]}).status_code == 422
        assert len(client.post("vectors", json={"ids": ["001.jpg", "002.jpg"]}).json()["vectors"]) == 2


def test_metrics_and_access_log_hold_no_client_text(server_factory, capfd):
    headers = {"authorization": f"Bearer {API_TOKEN}"}
    with server_factory("--api-token", API_TOKEN) as url, httpx2.Client(base_url=url, headers=headers) as client:
        for _ in range(3):
            client.post("search", json={"text": "secret boat"}, timeout=60)
        client.get("tags?prefix=secret"), client.get("secret/path"), client.request("SEARCH", "search")
        assert httpx2.get(f"{url}metrics").status_code == 401
        text = client.get("metrics").text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    counts = {tuple(sorted(s.labels.values())): s.value for s in samples if s.name.endswith("duration_seconds_count")}
    assert counts[("/search", "200", "POST")] == 3
    assert counts.keys() >= {("/tags", "200", "GET"), ("404", "GET", "other"), ("/metrics", "401", "GET")}
    log = capfd.readouterr().out
    assert log.count(" POST /search 200 ") == 3
    assert not any(private in output for private in ("secret", "SEARCH", API_TOKEN) for output in (text, log))


@contextmanager
def run_nginx(upstream):
    """Yield the port of an nginx that passes /photos/ to `upstream`, with its default proxy settings."""
    with socket.create_server(("127.0.0.1", 0)) as port_socket:
        port = port_socket.getsockname()[1]
    Path("nginx.conf").write_text(NGINX_CONFIG.format(port=port, upstream=upstream))
    with subprocess.Popen(["nginx", "-p", Path.cwd(), "-c", "nginx.conf", "-e", "stderr"]) as nginx:
        try:
            for _ in range(300):
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            yield port
        finally:
            nginx.terminate()


@pytest.mark.browser
@pytest.mark.skipif(not (shutil.which("nginx") or os.environ.get("CI")), reason="needs nginx on PATH")
@pytest.mark.parametrize(
    ("host", "flags", "keeps_prefix"), [("127.0.0.1", (), False), ("photos.test", ("--root-path", "/photos"), True)]
)
def test_page_works_behind_nginx_under_sub_path(server_factory, browser, image_directory, host, flags, keeps_prefix):
    """For a host other than loopback, a browser sends no Sec-Fetch-Site over HTTP."""
    noise = np.random.default_rng(0).integers(0, 20, (1500, 2000, 3), np.uint8)
    Image.fromarray(np.asarray(Image.open(image_directory / "003.jpg").resize((2000, 1500))) // 10 * 9 + noise).save(
        "large.png"
    )
    with server_factory(*flags) as url, run_nginx(url.rstrip("/") if keeps_prefix else url) as port:
        page = browser.new_page()
        page.goto(f"http://{host}:{port}/photos/?q=flower")
        expect(page.locator("#photos img").first).to_have_js_property("naturalWidth", 256)
        page.set_input_files("#file", "large.png")
        expect(page.locator("#chips")).to_contain_text("large.png")
        if flags:
            page.goto(f"http://{host}:{port}/photos/docs")
            expect(page.locator(".opblock").first).to_be_visible()
        foreign_headers = {"origin": "http://other.test"}
        response = httpx2.post(f"http://127.0.0.1:{port}/photos/search", json={"text": "a"}, headers=foreign_headers)
        assert response.status_code == 403
