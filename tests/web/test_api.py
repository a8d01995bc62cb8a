import base64
import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest
from commands import run_command
from fastapi.testclient import TestClient
from PIL import Image

from milvus_phh import ImageIndex
from milvus_phh.web.app import create_app

TOKEN = "a-token-that-is-long-enough"


@pytest.fixture
def api(server_factory):
    with server_factory() as url, httpx2.Client(base_url=url, timeout=30) as client:
        yield client


def get_cli_search_hits(*arguments):
    return [json.loads(line) for line in run_command("search", "--json", *arguments).stdout.splitlines()]


@pytest.mark.slow
def test_concurrent_searches_match_cli_results(api, image_directory):
    image_path = image_directory / "004.jpg"
    search_options = {"k": 5, "radius": 100, "with_tags": ["sea"], "filter": 'metadata["year"] > 2016', "rerank": False}
    flags = ["-k", 5, "--radius", 100, "--with-tag", "sea", "--filter", search_options["filter"], "--no-rerank"]
    cases = [
        ("search", {"json": {"tags": ["boat"], "k": 10}}, get_cli_search_hits("--tags", "boat")),
        ("search", {"json": {"tags": ["boat"], **search_options}}, get_cli_search_hits("--tags", "boat", *flags)),
        (
            "search",
            {"json": {"text": "Boats at sea", "id": "001.jpg"}},
            get_cli_search_hits("Boats", "at sea", "--id", "001.jpg"),
        ),
        ("search", {"json": {"id": "001.jpg"}}, get_cli_search_hits("--id", "001.jpg")),
        (
            "search",
            {"json": {"image": base64.b64encode(image_path.read_bytes()).decode()}},
            get_cli_search_hits("--image", image_path),
        ),
        (
            "search/photo",
            {"files": {"image": image_path.read_bytes()}, "data": {"tags": "balloon", "k": 3}},
            get_cli_search_hits("--image", image_path, "--tags", "balloon", "-k", 3),
        ),
    ]
    assert all(hits for _, _, hits in cases)
    with ThreadPoolExecutor(16) as pool:
        responses = pool.map(lambda case: api.post(case[0], **case[1]).json()["hits"], cases * 40)
        assert list(responses) == [hits for _, _, hits in cases * 40]


def test_read_endpoints_respond_before_and_after_swap(api):
    assert api.get("health").json() == {"status": "ok"}
    assert api.get("tags", params={"prefix": " #B"}).json() in (["boat", "balloon"], ["balloon", "boat"])
    assert api.get("thumbnail", params={"id": "001.jpg"}).content[:2] == b"\xff\xd8"
    assert api.get("records", params={"id": "nobody"}).status_code == 404
    unknown_tag_response = api.post("search", json={"tags": ["zzz"]})
    assert (unknown_tag_response.json()["hits"], unknown_tag_response.headers["x-unknown-tags"]) == ([], "%27zzz%27")
    assert (
        "boat"
        in api.post(
            "suggest", json={"image": base64.b64encode(api.get("thumbnail?id=000.jpg").content).decode()}
        ).json()
    )
    explanation = api.post(
        "explain", json={"tags": ["BOAT"], "hit": api.post("search", json={"tags": "boat"}).json()["hits"][0]["id"]}
    ).json()
    assert (explanation["bits"], explanation["shared_tags"]) == (256, ["boat"])

    run_command("swap", "--hasher", "lsh", "--bits", 16)
    info, encoded = api.get("info").json(), api.post("encode", json={"records": [{"tags": "boat"}]}).json()
    assert (info["hasher"], info["vector_field"], len(encoded["codes"][0])) == ("lsh", encoded["field"], 4)


def test_read_endpoints_take_where(api):
    where = {"$not": {"tags": "boat"}}
    parameters, boat_id = (
        {"where": json.dumps(where)},
        api.post("list", json={"with_tags": "boat"}).json()["records"][0]["id"],
    )
    assert api.get("tags", params=parameters | {"prefix": "b"}).json() == ["balloon"]
    assert api.post("tags", json={"where": where, "prefix": "b"}).json() == ["balloon"]
    assert api.get("facets", params=parameters).json() == api.post("facets", json={"where": where}).json()
    assert api.get("facets", params=parameters).json() != api.get("facets").json()
    assert "boat" not in api.post("suggest", json={"tags": "sea", "k": 99, "where": where}).json()
    assert api.post("copies", json={"id": boat_id, "where": {"id": []}}).json() == {"hits": []}
    for path in ("records", "thumbnail"):
        assert api.get(path, params=parameters | {"id": boat_id}).status_code == 404
    assert "boat" not in api.post("search", json={"tags": "baot", "where": where}).headers["x-unknown-tags"]
    assert "'boat'" in api.post("list", json={"with_tags": "boatt"}).json()["hint"]
    assert api.post(
        "list", content=f'{{"where": {'{"$not": ' * 5000}{{}}{"}" * 5001}', headers={"content-type": "application/json"}
    ).status_code in (400, 422)


def test_default_server_rejects_unsafe_requests(api, image_directory):
    assert api.post("records", json={"records": [{"id": "a", "tags": ["boat"]}]}).status_code == 403
    assert api.delete("records", params={"id": "001.jpg"}).status_code == 403
    for headers in (
        {"host": "other.example"},
        {"origin": "http://other.example"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
    ):
        assert api.get("info", headers=headers).status_code == 403
    assert api.get("info", headers={"origin": str(api.base_url).rstrip("/")}).json()["rows"] == 61

    path = str(image_directory / "001.jpg")
    assert api.get("thumbnail", params={"id": path}).status_code == 404
    for body in ({"file": path}, {"image": path}, {"tags": ["boat"], "k": 10_001}):
        assert api.post("search", json=body).status_code == 422
    assert api.post("encode", json={"records": [{"tags": "boat"}] * 1001}).status_code == 422
    assert api.post("search", content=b" " * (48 * 2**20 + 1)).status_code == 413
    assert api.post("search", content=(b" " * 2**20 for _ in range(49))).status_code == 413
    assert "requires a token" in run_command("serve", "--host", "0.0.0.0", status=1).stderr


def test_serve_rejects_invalid_options_at_startup():
    Path("file").touch()
    for uri in ("a.db", "http://127.0.0.1:1"):
        assert "would not protect" in run_command("serve", "--uri", uri, "--token", TOKEN, status=1).stderr
    assert "would not protect" in run_command("serve", status=1, MILVUS_PHH_TOKEN=TOKEN).stderr
    assert "at least 16" in run_command("serve", "--allow-writes", "--api-token", "", status=1).stderr
    assert "another --uploads" in run_command("serve", "--allow-writes", "--uploads", "file/uploads", status=1).stderr


def test_thumbnail_strips_exif_and_supports_etag(server_factory, image_directory):
    exif = Image.Exif()
    exif[271] = "SECRET"
    Image.open(image_directory / "001.jpg").save(
        file := io.BytesIO(), "JPEG", exif=exif, xmp=b"SECRET", comment="SECRET"
    )
    with server_factory("--allow-writes") as url, httpx2.Client(base_url=url, timeout=60) as api:
        api.post("records", json={"records": [{"id": "a", "image": base64.b64encode(file.getvalue()).decode()}]})
        responses = [api.get(f"thumbnail?id=a&size={size}") for size in (64, 2048)]
        responses.append(api.post("preview", files={"image": file.getvalue()}))
        assert [Image.open(io.BytesIO(response.content)).width for response in responses] == [64, 256, 256]
        assert not any(b"SECRET" in response.content for response in responses)
        assert api.get("thumbnail?id=a", headers={"if-none-match": responses[0].headers["etag"]}).status_code == 304


def test_authenticated_writes_update_records_and_uploads(server_factory, image_directory):
    Path("milvus-phh.toml").write_text('[hasher]\nname = "phh"\n[records.columns]\nfile = "title"\n')
    with server_factory("--allow-writes", MILVUS_PHH_API_TOKEN=TOKEN) as url:
        assert httpx2.get(f"{url}info").status_code == 401
        assert httpx2.get(f"{url}info", headers={"authorization": "Bearer no"}).json() == {
            "detail": "The API token is invalid."
        }
        api = httpx2.Client(base_url=url, headers={"authorization": f"Bearer {TOKEN}"})
        run_command("swap", "--hasher", "lsh")
        path = str(image_directory / "001.jpg")
        rows = [
            {"id": "../new", "image": base64.b64encode(Path(path).read_bytes()).decode(), "metadata": {"year": 1}},
            {"id": "sly", "tags": ["boat"], "title": path, "metadata": {"file": path}},
        ]
        assert api.post("records", json={"records": [*rows, {"id": "bad", "image": "AAAA"}]}).status_code == 422
        assert api.post("records", json={"records": [{"id": "a", "file": path}]}).status_code == 422
        assert api.post("records", json={"records": rows}).json() == {"stored": 2, "unchanged": 0, "blank": 0}
        assert [api.get("thumbnail", params={"id": row["id"]}).status_code for row in rows] == [200, 404]
        assert api.get("records", params={"id": "../new"}).json()["metadata"] == {"year": 1}
        assert api.delete("records", params={"id": ["sly", "nobody"]}).json() == {"deleted": 1}
        assert api.get("info").json()["rows"] == 62

        def read_uploads():
            return sorted(path.read_bytes() for path in Path("milvus-phh-uploads").rglob("*.jpeg"))

        first_image, second_image = (
            (image_directory / "001.jpg").read_bytes(),
            (image_directory / "002.jpg").read_bytes(),
        )
        replacement = {"image": base64.b64encode(second_image).decode()}
        api.post("records", json={"records": [rows[0] | {"id": "twin"}]})
        assert api.post("records", json={"records": [rows[0] | replacement, {"id": "x" * 2000}]}).status_code == 422
        assert read_uploads() == [first_image, first_image]
        api.post("records", json={"records": [rows[0] | replacement]})
        assert read_uploads() == sorted([first_image, second_image])
        assert api.post("records", json={"records": [{"id": "twin", "tags": ["boat"]}]}).json()["stored"] == 1
        assert read_uploads() == sorted([first_image, second_image])
        api.delete("records", params={"id": ["../new", "twin", "001.jpg"]})
        assert (list(Path("milvus-phh-uploads").glob("[!.]*")), Path(path).exists()) == ([], True)


def test_concurrent_writes_to_same_record_keep_one_upload(server_factory, image_directory):
    def post_record(request_index):
        image = base64.b64encode((image_directory / f"00{request_index % 2}.jpg").read_bytes()).decode()
        return httpx2.post(
            f"{url}records", json={"records": [{"id": "a", "image": image, "title": str(request_index)}]}, timeout=60
        )

    with server_factory("--allow-writes") as url, ThreadPoolExecutor(4) as pool:
        assert {response.status_code for response in pool.map(post_record, range(24))} == {200}
        file = httpx2.get(f"{url}records?id=a").json()["file"]
    assert list(Path("milvus-phh-uploads").resolve().rglob("*.jpeg")) == [Path(file)]


@pytest.mark.slow
def test_generated_requests_cause_no_server_error(server_factory):
    with server_factory("--allow-writes") as url:
        command = [
            sys.executable,
            "-m",
            "schemathesis.cli",
            "run",
            f"{url}openapi.json",
            "--checks",
            "not_a_server_error",
        ]
        options = ["--max-examples", "8", "--seed", "0", "--phases", "examples,coverage,fuzzing"]
        result = subprocess.run(command + options, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
    assert "Tested: 27" in result.stdout


def test_scoped_collection_lifecycle(server_factory, image_directory):
    def make_record(record_id, filename):
        return {
            "id": record_id,
            "image": base64.b64encode((image_directory / filename).read_bytes()).decode(),
            "tags": [record_id],
        }

    Path("milvus-phh.toml").write_text('[features]\nvisual = "sift"\n')
    with server_factory("--allow-writes", "--collection", "app") as url, httpx2.Client(base_url=url, timeout=60) as api:
        ann_scope, bo_scope = ({"scope": json.dumps({"user": user})} for user in ("ann", "bo"))
        assert (api.post("search", json={"text": "boat"}).json()["hits"], api.get("info").json()["rows"]) == ([], 0)
        api.post(
            "records", params=ann_scope, json={"records": [make_record("a", "000.jpg"), make_record("b", "001.jpg")]}
        )
        api.post("records", params=bo_scope, json={"records": [make_record("c", "002.jpg")]})
        assert api.get("info").json()["visual"] == "sift"

        assert api.post("records", params=bo_scope, json={"records": [make_record("a", "003.jpg")]}).status_code == 422
        assert api.get("thumbnail", params=bo_scope | {"id": "a"}).status_code == 404
        for invalid_params in ({"user": "bo"}, {"scope": ""}, {"scope": "{}"}, {"scope": "user=bo"}):
            assert api.post("list", params=invalid_params, json={}).status_code == 422
        image_query = {"image": make_record("a", "000.jpg")["image"]}
        assert [
            len(api.post("copies", params=scope, json=image_query).json()["hits"]) for scope in (ann_scope, bo_scope)
        ] == [1, 0]
        updated_record = api.patch("records", params=ann_scope | {"id": "a"}, json={"metadata": {"stars": 5}}).json()
        assert (updated_record["tags"], updated_record["metadata"]) == (["a"], {"user": "ann", "stars": 5})

        first_page = api.post("list", params=ann_scope, json={"limit": 1}).json()
        second_page = api.post("list", params=ann_scope, json={"limit": 1, "after": first_page["after"]}).json()
        assert ({page["records"][0]["id"] for page in (first_page, second_page)}, second_page["after"]) == (
            {"a", "b"},
            None,
        )
        Path("ann.parquet").write_bytes(api.get("export", params=ann_scope).content)
        assert api.post("delete", json={"where": {"user": "ann"}}).json() == {"deleted": 2}
        assert "Stored 2 records" in run_command("ingest", "ann.parquet", "--collection", "app").stderr
        assert api.delete("collection", params={"name": "photos"}).status_code == 422
        assert api.delete("collection", params={"name": "app"}).json() == {"dropped": "app"}
        assert api.post("list", json={}).json()["records"] == []


def test_rejected_request_changes_nothing(image_directory):
    image = base64.b64encode((image_directory / "001.jpg").read_bytes()).decode()
    new_records = [{"id": f"new{number}", "image": image} for number in range(129)]
    with ImageIndex("a.db") as index:
        stored_record = {"id": "taken", "file": image_directory / "000.jpg", "title": "Old", "user": "ann", "year": 1}
        index.ingest([stored_record], visual="sift", bits=16)
        client = TestClient(create_app(index, writes=True), "http://localhost")
        for method, url, body in [
            ("POST", '/records?scope={"user":"bo"}', {"records": [*new_records, {"id": "taken", "tags": ["b"]}]}),
            ("POST", "/delete?id=other", {"where": {"year": 1}}),
            ("DELETE", "/records?id=taken", {"where": {"year": 2}}),
            ("PATCH", "/records?id=other&id=taken", {"title": "New"}),
            ("DELETE", "/collection?name=photos&id=other", None),
            ("GET", '/health?scope={"user":"bo"}', None),
        ]:
            assert client.request(method, url, json=body).status_code == 422, url
            assert [(hit.id, hit.title) for hit in index.scan()] == [("taken", "Old")]
        client.post("/records", json={"records": [{"id": "taken", "title": None, "metadata": {"year": None}}]})
        assert (index.get("taken").title, index.get("taken").metadata) == (None, {"user": "ann"})
