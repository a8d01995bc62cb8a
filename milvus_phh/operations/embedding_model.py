"""The model that users declare to have computed their own embeddings."""

from milvus_phh.config import Config
from milvus_phh.errors import InputError
from milvus_phh.store import Store


def resolve_embedding_model(store: Store, config: Config, *, declare: bool = False) -> str | None:
    """Return the collection's model, or else the config's. With `declare`, a collection without one stores that.

    Raises:
        InputError: If the two differ.
    """
    configured, stored = config.get_embedding_model(), store.get_state().embedding_model
    if declare and store.embedder:
        configured = store.embedder.name
    if declare and not stored:
        stored = store.declare_embedding_model(configured)
    if (config.features.embedding_model or (declare and store.embedder)) and stored not in (None, configured):
        raise InputError(
            f"The embeddings of {store} come from {stored}, not {configured}, and the two can't be compared.\n"
            'Use another collection; or, if the name was wrong, run `milvus-phh swap` once with embedding_model = "".'
        )
    return stored or configured
