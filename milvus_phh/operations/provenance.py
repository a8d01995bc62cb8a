"""Which source supplied each of a record's values, and the rules by which a source changes them.

A source is the directory, a table or collection by a hash of its name, or the caller: Python, HTTP and `update`.

- The caller's latest value wins, what it omits stays, and None removes.
- A table or the directory removes only what it supplied itself. A table's values replace the others, and the
  directory's only add to them.
- A table or the directory that repeats a value which the caller has overridden changes nothing.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from milvus_phh.migrations.states import RENAMED_SOURCES, UNRECORDED_SOURCE
from milvus_phh.records.metadata import serialize_metadata
from milvus_phh.records.tags import normalize_tag

DIRECTORY, CALLER, SCOPE = "folder", "caller", "scope"
"""SCOPE holds the metadata that names a record's owner, so that no source removes it by omitting it."""
FIELD_HASH_LENGTH, VALUE_HASH_LENGTH, MAX_OVERRIDDEN_VALUES = 6, 10, 1000


class EntryKey(NamedTuple):
    column: Literal["title", "tags", "metadata"]
    name: str = ""
    """A normalized tag, or a metadata name."""

    @property
    def field(self) -> str:
        """What is replaced as a whole: the title, all the tags, or one metadata value."""
        return f"metadata.{self.name}" if self.column == "metadata" else self.column


class Entry(NamedTuple):
    value: Any
    source: str


@dataclass(frozen=True)
class Provenance:
    """A record's title, tags and metadata, each value with its source.

    Attributes:
        entries: The values.
        overridden_hashes: For each value of a table or the directory that the caller has replaced or removed, a hash
            of its field followed by one of the value.
    """

    entries: dict[EntryKey, Entry] = field(default_factory=dict)
    overridden_hashes: frozenset[str] = frozenset()

    @classmethod
    def decode(cls, record: Mapping[str, Any]) -> Provenance:
        """Read the columns `title`, `tags`, `metadata` and `sources` of a row, in the form that `encode` gives."""
        values = {EntryKey("title"): record["title"]} if record["title"] else {}
        values |= {EntryKey("tags", normalize_tag(tag)): tag for tag in record["tags"]}
        values |= {EntryKey("metadata", name): value for name, value in orjson.loads(record["metadata"]).items()}
        sources_text, *overridden_hashes = record["sources"].split(" ")
        names_text, _, selectors = sources_text.partition(":")
        names = [RENAMED_SOURCES.get(name, name) for name in names_text.split(",")]
        sources = [names[ord(selector) - ord("0")] for selector in selectors] or names[:1] * len(values)
        source_by_key = dict(zip(sorted(values), sources, strict=True))
        return cls(
            {key: Entry(value, source_by_key[key]) for key, value in values.items()}, frozenset(overridden_hashes)
        )

    def encode(self) -> dict[str, Any]:
        """Return those four columns, or raise ValueError if the metadata is too large.

        `sources` is one name; or several with commas, a colon, and a character that selects one for each entry in
        the order of their keys. Each overridden hash follows after a space.
        """
        names = sorted({entry.source for entry in self.entries.values()}) or [CALLER]
        selectors = "".join(chr(ord("0") + names.index(self.entries[key].source)) for key in sorted(self.entries))
        sources_text = names[0] if len(names) == 1 else f"{','.join(names)}:{selectors}"
        return {
            "title": self._get_values("title").get(""),
            "tags": list(self._get_values("tags").values()),
            "metadata": serialize_metadata(self._get_values("metadata")),
            "sources": " ".join([sources_text, *sorted(self.overridden_hashes)[:MAX_OVERRIDDEN_VALUES]]),
        }

    def merge(self, incoming: Provenance, source: str, cleared_fields: Collection[str] = ()) -> Provenance:
        """Return this stored record after `source` has given it as `incoming`.

        `cleared_fields` has "title" or "tags" if the caller gave that as None or empty.
        """
        if source == CALLER:
            return self._apply_caller_values(incoming, cleared_fields)
        return self._apply_source_values(incoming, source)

    def with_owner(self, owner: Mapping[str, Any]) -> Provenance:
        """Return a copy with the metadata values of `owner`, which belong to the scope."""
        entries = {EntryKey("metadata", name): Entry(value, SCOPE) for name, value in owner.items()}
        return Provenance(self.entries | entries, self.overridden_hashes)

    def get_changes_beyond_directory(self) -> dict[str, Any]:
        """Return the values that the directory didn't supply, as `update` takes them. One such tag gives all tags."""
        keys = [key for key, entry in self.entries.items() if entry.source not in (DIRECTORY, UNRECORDED_SOURCE)]
        record = self.encode()
        changes: dict[str, Any] = {key.column: record[key.column] for key in keys if key.column != "metadata"}
        metadata = {key.name: self.entries[key].value for key in keys if key.column == "metadata"}
        return changes | ({"metadata": metadata} if metadata else {})

    def get_filled_fields(self) -> set[str]:
        return {key.field for key, entry in self.entries.items() if entry.value is not None}

    def _apply_caller_values(self, incoming: Provenance, cleared_fields: Collection[str]) -> Provenance:
        fields = {*cleared_fields, *(key.field for key in incoming.entries)}
        replaced = {key: entry for key, entry in self.entries.items() if key.field in fields}
        overridden_hashes = set(self.overridden_hashes)
        for source in {entry.source for entry in replaced.values()} - {CALLER, SCOPE}:
            overridden_hashes.update(
                _hash_fields({k: entry for k, entry in replaced.items() if entry.source == source}).values()
            )
        new_entries = {key: entry for key, entry in incoming.entries.items() if entry.value is not None}
        # A metadata name keeps its position, so that giving the stored value again changes nothing.
        entries = {
            key: entry
            for key, entry in self.entries.items()
            if key not in replaced or (key.column == "metadata" and key in new_entries)
        }
        return Provenance(entries | new_entries, frozenset(overridden_hashes))

    def _apply_source_values(self, incoming: Provenance, source: str) -> Provenance:
        value_hashes = _hash_fields(incoming.entries)
        stale_fields = {name for name, value_hash in value_hashes.items() if value_hash in self.overridden_hashes}
        new_entries = {key: entry for key, entry in incoming.entries.items() if key.field not in stale_fields}
        entries = {key: entry for key, entry in self.entries.items() if entry.source != source}
        if source != DIRECTORY and any(key.column == "tags" for key in new_entries):
            entries = {key: entry for key, entry in entries.items() if key.column != "tags"}
        for key, entry in new_entries.items():
            other = entries.get(key, Entry(None, source))
            has_priority = entry.value is not None and (source != DIRECTORY or other.source == UNRECORDED_SOURCE)
            if has_priority or other.value is None:
                entries[key] = entry
        renewed_prefixes = tuple(value_hashes[name][:FIELD_HASH_LENGTH] for name in value_hashes.keys() - stale_fields)
        return Provenance(entries, frozenset(h for h in self.overridden_hashes if not h.startswith(renewed_prefixes)))

    def _get_values(self, column: str) -> dict[str, Any]:
        return {key.name: entry.value for key, entry in self.entries.items() if key.column == column}


def get_single_source_mask(sources: pa.Array, *names: str) -> NDArray[np.bool_]:
    """Mark the encoded `sources` in which one of `names` supplied every value, and none is overridden."""
    return np.asarray(pc.is_in(sources, pa.array(names)))


def get_contribution_mask(sources: pa.Array, name: str) -> NDArray[np.bool_]:
    """Mark the encoded `sources` in which `name` supplied any value."""
    return np.asarray(pc.match_substring_regex(sources, rf"^([^ :]*,)?{name}\b"))


def _hash_fields(entries: dict[EntryKey, Entry]) -> dict[str, str]:
    """Return, for each field that has a value, the hash by which it would be recorded as overridden."""
    values = {key.field: entry.value for key, entry in entries.items() if entry.value is not None}
    if "tags" in values:
        values["tags"] = sorted(key.name for key in entries if key.column == "tags")
    return {
        name: xxh3_64_hexdigest(name.encode())[:FIELD_HASH_LENGTH]
        + xxh3_64_hexdigest(orjson.dumps(value))[:VALUE_HASH_LENGTH]
        for name, value in values.items()
    }
