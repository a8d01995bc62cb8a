import os
import secrets
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

import pytest
from hypothesis import settings
from pyarrow.fs import S3FileSystem
from pymilvus import MilvusClient, MilvusException
from support import SERVER, TOKEN, make_records

from milvus_phh import ImageIndex, train
from milvus_phh.demo import draw_images
from milvus_phh.threads import CORE_COUNT

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the xdist workers already use every core
# Prevents the AWS SDK from querying the instance metadata service for credentials or a region.
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}


def pytest_xdist_auto_num_workers():
    """Use more workers than cores, because tests also wait for locks and for other processes."""
    return CORE_COUNT + 2


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Run each test in an empty directory, without MILVUS_PHH_* variables.

    The directory is also HOME, because plain Milvus Lite clients can't share a home directory.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")))  # noqa: PTH111
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    for name in [name for name in os.environ if name.startswith("MILVUS_PHH_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def index_options(tmp_path):
    """ImageIndex arguments for a new collection: on the test server if there is one, otherwise on Milvus Lite."""
    collection_name = f"test_{secrets.token_hex(4)}"
    yield {"uri": SERVER or str(tmp_path / "test.db"), "collection": collection_name, "token": TOKEN}
    if SERVER:
        client = MilvusClient(SERVER, token=TOKEN or "")
        with suppress(MilvusException):
            client.drop_alias(collection_name)
        for table in client.list_collections():
            if table.startswith(collection_name):
                client.drop_collection(table)


@pytest.fixture
def cli_flags(index_options, monkeypatch):
    """Command-line flags that select the collection of `index_options`."""
    monkeypatch.setenv("MILVUS_PHH_TOKEN", TOKEN or "")
    return "--uri", index_options["uri"], "--collection", index_options["collection"]


@pytest.fixture(scope="session")
def records():
    return make_records(300)


@pytest.fixture(scope="session")
def encoder(records):
    return train(records, bits=64)


@pytest.fixture
def index(index_options, encoder, records):
    with ImageIndex(**index_options, encoder=encoder) as index:
        index.ingest(records)
        yield index


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """A directory of 60 synthetic images and a metadata.jsonl. It is shared, so copy it before modifying it."""
    directory = tmp_path_factory.mktemp("pictures")
    draw_images(directory, 60)
    return directory


@pytest.fixture
def decoded_images(monkeypatch):
    """A list that records each image that an extractor decodes during the test."""
    from milvus_phh.features import extractor

    decoded_images, decode = [], extractor.decode_image
    monkeypatch.setattr(
        extractor, "decode_image", lambda image, side: decoded_images.append(image) or decode(image, side)
    )
    return decoded_images


@pytest.fixture(scope="session")
def s3_settings(tmp_path_factory):
    """Environment variables that point S3 clients at a MinIO server on the loopback interface."""
    if not (shutil.which("minio") or os.environ.get("CI")):
        pytest.skip("needs MinIO on PATH")
    with socket.create_server(("127.0.0.1", 0)) as port_socket:
        address = f"127.0.0.1:{port_socket.getsockname()[1]}"
    directory, user, password = tmp_path_factory.mktemp("minio"), "tester", secrets.token_hex(8)
    server_environment = {
        "MINIO_ROOT_USER": user,
        "MINIO_ROOT_PASSWORD": password,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    command = [
        "minio",
        "server",
        "--quiet",
        "--address",
        address,
        "--certs-dir",
        directory / "certs",
        directory / "data",
    ]
    with subprocess.Popen(command, env=os.environ | server_environment, stdout=subprocess.DEVNULL) as server:
        for _ in range(300):
            with suppress(OSError), urlopen(f"http://{address}/minio/health/cluster"):
                break
            time.sleep(0.1)
        yield {"AWS_ENDPOINT_URL": f"http://{address}", "AWS_ACCESS_KEY_ID": user, "AWS_SECRET_ACCESS_KEY": password}
        server.kill()


@pytest.fixture
def upload(s3_settings, monkeypatch):
    """A function that copies a directory to a new bucket and returns its URL. Its `files` is the S3 file system."""
    for name, value in s3_settings.items():
        monkeypatch.setenv(name, value)

    def upload_directory(directory, bucket=None):
        upload_directory.files.create_dir(bucket := bucket or f"b{secrets.token_hex(4)}")
        for path in filter(Path.is_file, Path(directory).rglob("*")):
            with upload_directory.files.open_output_stream(
                f"{bucket}/{path.relative_to(directory).as_posix()}", None
            ) as file:
                file.write(path.read_bytes())
        return f"s3://{bucket}"

    upload_directory.files = S3FileSystem(endpoint_override=s3_settings["AWS_ENDPOINT_URL"], allow_bucket_creation=True)
    return upload_directory
