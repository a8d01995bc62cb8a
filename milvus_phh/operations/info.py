"""What a collection holds, and whether its encoder still fits it."""

from dataclasses import dataclass, replace

from milvus_phh.migrations.encoder_files import get_upgrade_advice
from milvus_phh.operations.retraining import VECTOR_DRIFT, get_retrain_reason, has_vector_drift
from milvus_phh.search.recall import Recall
from milvus_phh.store import Generation, Store


@dataclass(frozen=True)
class Info:
    """A description of a collection. Until its first record, it has only its name."""

    collection: str
    rows: int = 0
    hasher: str | None = None
    bits: int | None = None
    fingerprint: str | None = None
    visual: str | None = None
    known_tags: int = 0
    trained_rows: int = 0
    blank_rows: int = 0
    unfamiliar_rows: int = 0
    """The rows that are blank, or whose tags are mostly outside the encoder's vocabulary."""
    index: str | None = None
    store_features: bool | None = None
    can_roll_back: bool = False
    retrains: bool | None = None
    """Whether it retrains automatically as it grows or drifts."""
    milvus_collection: str | None = None
    vector_field: str | None = None
    advice: str | None = None
    search_bytes: int | None = None
    """The size of all that a default search ranks a record by."""
    held_bytes: int | None = None
    """The size of its code and rerank data as Milvus holds them, partly as text."""
    float_bytes: int | None = None
    """The size of its vector as float32."""
    recall: Recall | None = None
    """None unless it was requested, and the collection stores vectors."""


def describe_collection(store: Store, recall: Recall | None, live: Generation) -> Info:
    header, visual, state = live.encoder.header, live.encoder.featurizer.visual, store.get_state()
    info = Info(
        collection=store.name,
        rows=live.count_rows(),
        hasher=header.hasher,
        bits=live.encoder.bits,
        fingerprint=header.fingerprint,
        visual=str(visual) if visual else None,
        blank_rows=live.count_blank_rows(),
        unfamiliar_rows=live.count_unfamiliar_rows(),
        index=live.table.describe_index().index_type,
        store_features=live.spec.store_features,
        can_roll_back=state.previous is not None,
        retrains=state.auto_retrains,
        milvus_collection=live.spec.codes,
        vector_field=live.spec.field,
        search_bytes=live.encoder.search_bytes,
        held_bytes=live.stored_code_bytes,
        float_bytes=4 * visual.width if visual else None,
        recall=recall,
    )
    if store.scope:  # the rest would reveal other owners' records
        return info
    reason = get_retrain_reason(live) or (VECTOR_DRIFT if has_vector_drift(live) else None)
    reason = reason or (get_upgrade_advice(header.version) if visual else None)
    remedy = "It is being retrained. If that is interrupted," if state.is_rebuilding else "Retraining would pay:"
    advice = reason and f"{reason} {remedy} run `milvus-phh swap`."
    return replace(info, known_tags=len(header.vocabulary), trained_rows=header.trained_rows, advice=advice)
