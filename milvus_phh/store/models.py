"""A collection's state, as its catalog stores it."""

import time
from typing import Literal

from pydantic import BaseModel, ConfigDict

from milvus_phh.features import VisualInput
from milvus_phh.records.tokens import TOKEN_VERSION
from milvus_phh.store.hamming_index import HammingIndex
from milvus_phh.store.training_state import TrainingState

FORMAT_VERSION = 3

VectorKind = Literal["own", "photo"]
"""Where a vector comes from: the user supplied it, or an extractor computed it from the record's image."""


class _StoredModel(BaseModel):
    model_config = ConfigDict(frozen=True)


class VectorSpec(_StoredModel):
    view: str
    width: int
    origin: str = ""
    """The extractor's fingerprint."""
    table: str | None = None
    """None if the vectors aren't stored."""

    @classmethod
    def from_visual(cls, visual: VisualInput) -> VectorSpec:
        return cls(view=visual.view, width=visual.width, origin=visual.origin)

    def with_table(self, table: str | None) -> VectorSpec:
        return self.model_copy(update={"table": table})


class Storage(_StoredModel):
    """The user's settings for how records are stored."""

    index: str | None = None
    """If it is None, the collection's size decides."""
    store_features: bool = True
    owner_field: str = "user"
    """The metadata name whose values' digests are in the indexed field `owner`."""

    def with_settings(self, settings: BaseModel) -> Storage:
        """Return a copy with each field that `settings` gives a value."""
        return self.model_copy(update=settings.model_dump(include={*Storage.model_fields}, exclude_none=True))


class GenerationSpec(Storage):
    codes: str
    """The name of the table of records."""
    field: str
    """The name of its vector field."""
    code_bytes: int
    payload_bytes: int
    """The length of a record's rerank data."""
    ascii_bytes: int = 0
    """How many of its last bytes are stored as they are, and not in base 85."""
    omitted_code_bytes: int = 0
    """How many of a code's last bytes are not repeated in the field `payload`."""
    packs_records: bool = False
    """Whether that field ends with a copy of the record, so that a search needs no other field."""
    lists: int
    """BIN_IVF_FLAT's `nlist`; 0 for BIN_FLAT."""
    prefers_graph: bool = False
    vectors: dict[VectorKind, VectorSpec]
    token_version: int = 0
    """The version of `records.tokens` that all its rows have."""

    @property
    def has_current_tokens(self) -> bool:
        return self.token_version == TOKEN_VERSION

    @property
    def hamming_index(self) -> HammingIndex:
        return HammingIndex(self.lists, self.prefers_graph)

    @property
    def base85_bytes(self) -> int:
        """How many bytes of the code and the rerank data the field `payload` holds in base 85."""
        return self.code_bytes - self.omitted_code_bytes + self.payload_bytes - self.ascii_bytes

    @property
    def storage(self) -> Storage:
        return Storage().with_settings(self)

    @property
    def table_names(self) -> set[str]:
        return {self.codes, *(spec.table for spec in self.vectors.values() if spec.table)}


class State(_StoredModel):
    version: int = FORMAT_VERSION
    number: int = 1
    live: GenerationSpec
    previous: GenerationSpec | None = None
    rebuild_epoch: int = 0
    """The number of rebuilds that have started. Only the last may switch generations."""
    rebuild_expires_at: float = 0
    """While that rebuild runs: the time after which it is presumed dead, and a retraining may start."""
    training: TrainingState = TrainingState()
    embedding_model: str | None = None
    """The model that was declared to have computed the user's own vectors."""
    has_obsolete_tables: bool = False
    """A migration has yet to drop the tables that it copied."""

    @property
    def auto_retrains(self) -> bool:
        return self.live.store_features and not self.training.is_pinned

    @property
    def accepts_visual_input(self) -> bool:
        """Whether the encoder reads tags alone only because the first records had nothing else."""
        return self.training.is_visual_input_pending and not (self.training.is_pinned or self.live.vectors)

    @property
    def is_rebuilding(self) -> bool:
        return time.time() < self.rebuild_expires_at

    @property
    def generations(self) -> list[GenerationSpec]:
        return [self.live, self.previous] if self.previous else [self.live]

    @property
    def table_names(self) -> set[str]:
        return {name for spec in self.generations for name in spec.table_names}
