"""Observing the Milvus server that tests/with_server.py started: its load, its segments and its memory."""

import time
from contextlib import suppress
from pathlib import Path

import httpx2
from common import SERVER, TOKEN, wait_until_indexed
from pymilvus import MilvusClient

from milvus_phh.store import Address
from milvus_phh.store.milvus.server import ServerClient

IDLE_CPU_SHARE = 0.25
POLL_SECONDS = 5
IDLE_SECONDS = 15


def read_process_file(name: str) -> str:
    """Read a file in /proc of the server that shares this process's network namespace."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            shares_network = (process / "ns/net").samefile("/proc/self/ns/net")
            if shares_network and (process / "cmdline").read_text().endswith("standalone\0"):
                return (process / name).read_text()
    raise SystemExit("Run this through tests/with_server.py.")


def get_cpu_seconds() -> float:
    return sum(map(int, read_process_file("stat").split()[13:15])) / 100


def wait_until_idle() -> None:
    """Block until the server has been idle for IDLE_SECONDS in a row."""
    idle_since = time.monotonic()
    while time.monotonic() < idle_since + IDLE_SECONDS:
        before = get_cpu_seconds()
        time.sleep(POLL_SECONDS)
        if get_cpu_seconds() - before > IDLE_CPU_SHARE * POLL_SECONDS:
            idle_since = time.monotonic()


def merge_segments(client: MilvusClient, collection: str) -> None:
    """Compact `collection` now, as Milvus otherwise would during a measurement."""
    # `client.compact` sends only the name, which Milvus 2.3 ignores: it would compact and reindex every collection.
    collection_id = client.describe_collection(collection)["collection_id"]
    job = ServerClient(Address(SERVER, TOKEN or "")).call("ManualCompaction", collectionID=collection_id).compactionID
    while client.get_compaction_state(job) != "Completed":
        time.sleep(1)
    wait_until_indexed(client, collection)


def get_resident_bytes() -> float:
    """Return the server's anonymous resident memory, without Go's heap, which holds no rows."""
    wait_until_idle()
    lines = httpx2.get("http://127.0.0.1:9091/metrics").text.splitlines()
    go_stats = dict(line.removeprefix("go_memstats_").split() for line in lines if line.startswith("go_memstats_"))
    total = 1024 * int(read_process_file("status").partition("RssAnon:")[2].split()[0])
    return total - float(go_stats["sys_bytes"]) + float(go_stats["heap_released_bytes"])


def measure_loaded_bytes(client: MilvusClient, collection: str) -> float:
    """Return the resident memory that releasing `collection` frees."""
    client.load_collection(collection)
    loaded = get_resident_bytes()
    client.release_collection(collection)
    return loaded - get_resident_bytes()
