"""Another program's collection of float vectors, as records. It is only ever read."""

import os
from collections.abc import Mapping
from typing import Any

from milvus_phh.errors import validate_values
from milvus_phh.records import ReadOptions, Records
from milvus_phh.records.raw import RecordField
from milvus_phh.store.address import Address, Tls
from milvus_phh.store.external.lite_reader import LiteReader
from milvus_phh.store.external.server_reader import ServerReader


def read_collection(
    name: str,
    uri: str | os.PathLike[str],
    *,
    token: str | None = None,
    timeout: float = 30,
    tls: Mapping[str, Any] | None = None,
    columns: Mapping[RecordField, str] | None = None,
    tag_separator: str = "auto",
    ignore_metric: bool = False,
) -> Records:
    """Return a lazy source of records for `ImageIndex.ingest`.

    Args:
        name: A Milvus collection of float vectors.
        uri: A Milvus Lite file, or a server's URI.
        token: The server's token.
        timeout: The seconds allowed for each request.
        tls: The settings of the config's [milvus.tls].
        columns: The collection's field for each record field whose name differs, as in `{"tags": "keywords"}`.
        tag_separator: What separates tags that are one text.
        ignore_metric: Read it even if its metric, L2 or IP, gives another order than the cosine. Otherwise an ingest
            raises InputError before it stores anything.

    Raises:
        InputError: If `uri` or a setting is invalid.
    """
    address = Address(os.fspath(uri), token or "", timeout, validate_values(Tls, tls or {}))
    read_options = validate_values(ReadOptions, {"columns": columns or {}, "tag_separator": tag_separator})
    return Records((LiteReader if address.is_lite else ServerReader)(address, name, ignore_metric), read_options)
