"""Rows that were written with an earlier version of `records.tokens` are written again, in place.

No value or version of a record changes, so the migration may be killed, or run by several processes at once.
"""

import logging

from milvus_phh import progress
from milvus_phh.errors import StoreError
from milvus_phh.records.tokens import TOKEN_VERSION
from milvus_phh.store import ALL_COLUMNS, NO_FILTER, Store

logger = logging.getLogger(__name__)


def upgrade_tokens(store: Store) -> None:
    """Rewrite the live generation's rows if their tokens are outdated. A process that may only read just warns."""
    if (live := store.get_state().live).has_current_tokens:
        return
    logger.warning("Indexing the words and metadata of the %s. This happens once.", store)
    try:
        _rewrite_rows(store.without_scope(), live.codes)
    except StoreError as error:
        logger.warning("Words will miss metadata and titles until a process that may write opens it. %s", error)


def _rewrite_rows(store: Store, table_name: str) -> None:
    with store.acquire_lock() as lock:  # this stores the current format, so that earlier releases stop writing
        row_count = store.get_generation(store.change_state(lock).live).estimate_row_count()
    with progress.track_progress("Upgrading", row_count) as set_progress:
        rewritten_count = 0
        store.wait_until_visible()
        for page in store.scan(NO_FILTER, []):
            with store.acquire_lock(ids := page["id"].to_pylist()) as lock:
                live = store.get_generation(lock.state.live)
                if live.spec.codes != table_name or live.spec.has_current_tokens:
                    return
                rows = live.fetch_rows(ids, ALL_COLUMNS, lock.consistency)
                live.write_rows(rows.filter_rows(rows.get_valid_mask("id")))
            set_progress(rewritten_count := rewritten_count + len(ids))
    store.wait_until_visible()
    with store.acquire_lock() as lock:
        if lock.state.live.codes == table_name:
            store.change_state(lock, live=lock.state.live.model_copy(update={"token_version": TOKEN_VERSION}))
