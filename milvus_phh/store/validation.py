"""What is checked when a process first opens a collection: that its names are available, and that it is complete."""

from milvus_phh.errors import StoreError
from milvus_phh.store.backend import Backend
from milvus_phh.store.catalog import Catalog
from milvus_phh.store.errors import RequestError
from milvus_phh.store.generation import Generation
from milvus_phh.store.models import State


def prepare_catalog(catalog: Catalog) -> None:
    """Make the catalog readable, creating it if need be. Raise StoreError if another program uses its names."""
    backend, table = catalog.backend, catalog.table
    has_alias = backend.has_table(catalog.collection)  # first, since another process may be creating both
    if not backend.has_table(table.name):
        backend.validate_new_name(table.name)
        if has_alias:
            raise _create_name_error(catalog.collection)
    elif not backend.is_managed_table(table.name):
        raise _create_name_error(table.name)
    try:
        catalog.get_leased_snapshot()
    except RequestError:  # it is new, released or only partly created
        table.create()
        table.load()


def is_external_collection(backend: Backend, name: str) -> bool:
    return backend.has_table(name) and not backend.is_managed_table(name)


def require_all_vectors(backend: Backend, state: State, live: Generation) -> None:
    """Raise StoreError if a table of `state` is missing, or a vector that a live row refers to."""
    is_complete = state.table_names <= set(backend.list_tables())
    for kind in live.vector_tables if is_complete and live.spec.store_features else ():
        key_ranges = live.table.iter_key_ranges()
        is_complete &= not any(live.find_orphan_and_missing_vectors(kind, key_range)[1] for key_range in key_ranges)
    if not is_complete:
        raise StoreError(
            f"The {live} lacks some of its vectors. It may have been copied while it was being written.\n"
            "Restore it, or copy it again when it is idle."
        )


def _create_name_error(name: str) -> StoreError:
    return StoreError(
        f"{name!r} exists and was not made by milvus-phh, so it is left unchanged. Choose another --collection."
    )
