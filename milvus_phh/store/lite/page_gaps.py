"""When SQLite moves rows between pages, it leaves copies in their unallocated gaps, even with `secure_delete`.

No statement overwrites those, so they are zeroed in the file. See https://sqlite.org/fileformat2.html.
"""

import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

_HEADER_BYTES_BY_PAGE_TYPE = {5: 12, 13: 8}
"""For the interior and leaf pages of a table."""
_JOURNAL_HEADER = struct.Struct(">8xI8xII")
_PAGE_NUMBER_BYTES = _CHECKSUM_BYTES = 4


def iter_journaled_pages(journal_path: Path) -> Iterator[int]:
    """Yield the numbers of the pages that the running transaction has changed."""
    with journal_path.open("rb", 0) as file:
        offset, size = 0, journal_path.stat().st_size
        while offset + _JOURNAL_HEADER.size <= size:
            header = os.pread(file.fileno(), _JOURNAL_HEADER.size, offset)
            record_count, sector_bytes, page_bytes = _JOURNAL_HEADER.unpack(header)
            start, record_bytes = offset + sector_bytes, _PAGE_NUMBER_BYTES + page_bytes + _CHECKSUM_BYTES
            end = start + record_count * record_bytes if record_count else size  # the last segment has no count yet
            for record_offset in range(start, end, record_bytes):
                yield int.from_bytes(os.pread(file.fileno(), _PAGE_NUMBER_BYTES, record_offset))
            offset = -(-end // sector_bytes) * sector_bytes


def erase_page_gaps(path: Path, page_numbers: Iterable[int], page_bytes: int) -> None:
    """Zero the gap of each of these pages that belongs to a table. No transaction may be running."""
    with path.open("r+b", 0) as file:
        for offset in ((page_number - 1) * page_bytes for page_number in page_numbers):
            page = os.pread(file.fileno(), page_bytes, offset)
            if page and (header_bytes := _HEADER_BYTES_BY_PAGE_TYPE.get(page[0])):
                cell_count, content_start = struct.unpack_from(">HH", page, 3)
                gap = page[(gap_start := header_bytes + 2 * cell_count) : content_start]
                if gap.strip(b"\0"):
                    os.pwrite(file.fileno(), bytes(len(gap)), offset + gap_start)
