"""A collection's state of format 2, and the sources that its records name."""

from typing import Any

UNRECORDED_SOURCE = ""
"""The source of a record from format 1, until some source gives it again."""
RENAMED_SOURCES = {"edit": "caller"}
"""In format 2, `update` was a source of its own."""


def upgrade_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return a state of format 2 in format 3, and any other unchanged. The tables of format 2 need no change."""
    if state["version"] != 2:
        return state
    return {
        "version": 3,
        "number": state["number"],
        "live": state["live"],
        "previous": state["previous"],
        "rebuild_epoch": state["claim"],
        "rebuild_expires_at": state["busy_until"],
        "training": {
            "is_pinned": state["pinned"],
            "has_bootstrap_encoder": state["provisional"],
            "is_visual_input_pending": state["awaits_looks"],
        },
        "embedding_model": state["embedding_model"],
        "has_obsolete_tables": state["migrating"],
    }
