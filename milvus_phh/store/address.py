"""Where Milvus is, and the credentials for it."""

import base64
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from milvus_phh.errors import InputError
from milvus_phh.files import expand_user_path


@dataclass(frozen=True)
class Tls:
    """PEM files, for a private certificate authority and for mutual TLS."""

    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    server_name: str | None = None
    """The name in the server's certificate, if that isn't its host name."""


@dataclass(frozen=True)
class Address:
    """The path of a Milvus Lite file, or a server's URI."""

    uri: str = field(repr=False)  # a URI may hold a password
    token: str = field(default="", repr=False)
    timeout: float = 30.0
    tls: Tls = Tls()

    def __post_init__(self) -> None:
        if self.tls != Tls() and not self.uri.startswith("https://"):
            raise InputError("[milvus.tls] needs a URI that starts with https://.")
        if bool(self.tls.cert_file) != bool(self.tls.key_file):
            raise InputError("[milvus.tls] needs cert_file and key_file together.")
        if self.is_lite:
            if not self.uri.endswith(".db"):
                raise InputError("The URI must be a file ending in .db, or a server as in http://localhost:19530.")
            # Absolute, since the working directory may change.
            object.__setattr__(self, "uri", str(expand_user_path(self.uri).resolve()))
            return
        try:
            parts = urlsplit(self.uri)
            is_valid = parts.scheme in ("http", "https", "tcp") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise InputError("A server's URI must look like http://host:19530 or https://host.")

    @property
    def is_lite(self) -> bool:
        return "://" not in self.uri

    def __str__(self) -> str:
        if self.is_lite:
            return self.uri
        parts = urlsplit(self.uri)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def build_headers(self) -> list[tuple[str, str]]:
        """Return the gRPC metadata that gives the token and the database name."""
        if self.is_lite:
            return []
        parts = urlsplit(self.uri)
        token = self.token or unquote(parts.netloc.rpartition("@")[0])
        headers = {"authorization": base64.b64encode(token.encode()).decode(), "dbname": parts.path.strip("/")}
        return [(name, value) for name, value in headers.items() if value]
