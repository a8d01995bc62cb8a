"""The config file, milvus-phh.toml."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SecretStr
from pydantic.json_schema import SkipJsonSchema

from milvus_phh.encoding.training_config import ImageSize, MaxTags, TrainingConfig
from milvus_phh.errors import InputError, validate_values
from milvus_phh.features.embedder import EmbedderClient, ImportPath
from milvus_phh.features.vision import NON_MODEL_VISUALS, resolve_model_name
from milvus_phh.files import expand_user_path
from milvus_phh.hashers.base import Bits, Seed
from milvus_phh.records import ReadOptions, Records, Source, read_records

DEFAULT_PATH = Path("milvus-phh.toml")


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class TlsConfig(_Section):
    ca_file: Path | None = Field(None, description="A private certificate authority, as PEM.")
    cert_file: Path | None = Field(None, description="This client's certificate, for mutual TLS.")
    key_file: Path | None = Field(None, description="Its key.")
    server_name: str | None = Field(None, description="The name in the server's certificate, if that isn't its host's.")


class MilvusConfig(_Section):
    uri: str = Field(
        "milvus-phh.db", repr=False, description="A file ending in .db for Milvus Lite, or a server's URI."
    )
    collection: str = "photos"
    token: SecretStr | None = Field(None, description='An API key, or "user:password".')
    timeout: float = Field(30, gt=0, description="Seconds allowed for each call to a server.")
    tls: TlsConfig = TlsConfig()
    index: Literal["BIN_FLAT", "BIN_IVF_FLAT", "HNSW"] | None = Field(
        None, description="By the collection's size if unset."
    )
    probes: int | None = Field(
        None, ge=1, le=1024, description="The lists that a search reads. By its candidates if unset."
    )
    store_features: bool | None = Field(None, description="Keep each row's vector for swaps. True if unset.")
    retrain: bool | None = Field(None, description="False pins the encoder, as giving one does; true lets it go again.")
    owner_field: str | None = Field(
        None, description="The metadata name that is found through an index. user if unset."
    )
    scope: dict[str, str | bool | int | float] | None = Field(None, description="Confine everything to one owner.")
    uploads: Path | None = Field(None, description="Where photos that are given as bytes are kept.")


class HasherConfig(_Section):
    """Any further keys are the hasher's own options."""

    model_config = ConfigDict(extra="allow")

    name: str | None = Field(None, description="phh if unset.")
    bits: Bits | None = Field(None, description="If unset, 1,024 for phh on embeddings, and otherwise 256.")
    seed: Seed | None = Field(None, description="0 if unset.")


class FeaturesConfig(_Section):
    visual: str | None = Field(None, description="A vision model, sift, none, or the column embedding or bow.")
    image_size: ImageSize | None = Field(None, description="The side of the square that a vision model is given.")
    max_tags: MaxTags | None = Field(None, description="How many of the commonest tags are learned.")
    embedding_model: str | None = Field(None, description="The model behind your own embeddings, to search by photo.")
    embedder: str | None = Field(
        None,
        pattern=r"^[\w.]+:[\w.]+$",
        description="Your own model, as module:attribute. The module may be beside this file.",
    )
    embedder_directory: SkipJsonSchema[Path | None] = None


class RunConfig(_Section):
    strict: bool = Field(False, description="Stop at the first bad row.")
    scheduler: str | None = Field(None, description="The address of a Dask scheduler.")


class Config(_Section):
    milvus: MilvusConfig = MilvusConfig()
    hasher: HasherConfig = HasherConfig()
    features: FeaturesConfig = FeaturesConfig()
    records: ReadOptions = ReadOptions()
    run: RunConfig = RunConfig()
    follows_swaps: SkipJsonSchema[bool] = False
    """If True, the settings that a swap can change apply only when a collection is created."""

    @classmethod
    def load(cls, path: str | os.PathLike[str] | Config | None = None, **overrides: Mapping[str, Any]) -> Config:
        """Load a config, and apply `overrides` to it.

        Args:
            path: A TOML file, an existing config, or None for the defaults.
            **overrides: Settings by section name. A value takes precedence over the loaded one unless it is None.

        Raises:
            InputError: If the file can't be read or parsed, or a setting is invalid.
        """
        sections = (
            path.model_dump() if isinstance(path, Config) else _read_config_file(expand_user_path(path)) if path else {}
        )
        for name, values in overrides.items():
            sections[name] = sections.get(name, {}) | {key: value for key, value in values.items() if value is not None}
        return validate_values(cls, sections)

    def with_live_settings(self) -> Config:
        """Return a config for a long-running process, which follows swaps and receives its records from callers.

        The `records` and `run` sections are reset to their defaults.
        """
        return Config(milvus=self.milvus, hasher=self.hasher, features=self.features, follows_swaps=True)

    def get_embedding_model(self) -> str | None:
        """Return the resolved name of `features.embedding_model`, or else of `features.visual` if it is a model."""
        visual = self.features.visual
        model = self.features.embedding_model or (None if str(visual).lower() in NON_MODEL_VISUALS else visual)
        return resolve_model_name(model) if model else None

    def create_embedder_client(self) -> EmbedderClient | None:
        """Return a client for `features.embedder`, which imports that only when it is first needed."""
        features = self.features
        return EmbedderClient(ImportPath(features.embedder, features.embedder_directory)) if features.embedder else None

    def read(self, source: Source) -> Records:
        """Open `source` with the read options of the `records` section."""
        return read_records(source, **self.records.model_dump())

    def get_training_config(self) -> TrainingConfig:
        hasher, features = (
            self.hasher.model_dump(),
            self.features.model_dump(exclude={"embedding_model", "embedder", "embedder_directory"}),
        )
        feature_settings = {name: value for name, value in features.items() if value is not None}
        return TrainingConfig.from_settings(**{"hasher": hasher.pop("name")} | hasher | feature_settings)


def _read_config_file(path: Path) -> dict[str, Any]:
    """Parse and validate a config file, and resolve the relative paths in it against its directory."""
    try:
        sections = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"The config file {path} can't be read: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path} isn't valid TOML: {error}.") from None
    milvus = sections.get("milvus")
    if isinstance(milvus, dict) and isinstance(uri := milvus.get("uri"), str) and "://" not in uri:
        milvus["uri"] = str(path.parent / expand_user_path(uri))
    if isinstance(milvus, dict) and isinstance(uploads := milvus.get("uploads"), str):
        milvus["uploads"] = str(path.parent / expand_user_path(uploads))
    tls = validate_values(Config, sections, str(path)).milvus.tls
    for name, tls_path in ((name, value) for name, value in tls if isinstance(value, Path)):
        sections["milvus"]["tls"][name] = path.parent / expand_user_path(tls_path)
    if sections.get("features", {}).get("embedder"):
        sections["features"]["embedder_directory"] = path.parent.absolute()
    return sections
