"""Records that are read and validated once, and cached for any number of passes."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milvus_phh import progress
from milvus_phh.errors import InputError
from milvus_phh.pipeline.runner import Runner, Task
from milvus_phh.records import Batch, ReadOptions, Records, RowError
from milvus_phh.records.batch import VECTOR_FIELDS, RowErrors, get_list_lengths
from milvus_phh.records.checks import validate_part
from milvus_phh.records.raw import Part

logger = logging.getLogger(__name__)

type BatchValidator = Callable[[Batch], Batch]
"""A function that returns the batch without the rows that it rejects."""


@dataclass
class RowErrorLog:
    """Logs and collects each distinct row error. If `strict`, the first one raises `InputError` instead."""

    strict: bool = False
    _errors: dict[RowError, None] = field(default_factory=dict)

    def add(self, errors: Iterable[RowError]) -> None:
        for error in sorted(errors, key=lambda error: error.row):
            if self.strict:
                raise InputError(str(error))
            if error not in self._errors:
                self._errors[error] = None
                logger.warning("%s", error)

    @property
    def rejects(self) -> list[RowError]:
        """The errors of invalid rows."""
        return [error for error in self._errors if not error.superseded]

    @property
    def repeats(self) -> list[RowError]:
        """The errors of rows that a later row with the same id superseded."""
        return [error for error in self._errors if error.superseded]


@dataclass(frozen=True)
class _BatchSummary:
    """What the driver needs to know about a batch that may be cached in another process."""

    id_hashes: NDArray[np.bytes_]
    row_numbers: NDArray[np.int64]
    source: str
    image_count: int
    dimension_counts: dict[str, Counter[int]]
    errors: list[RowError]


@dataclass(frozen=True)
class Dataset:
    name: str
    runner: Runner
    error_log: RowErrorLog
    row_count: int
    """The number of distinct ids."""
    image_count: int
    """The number of rows that have an image, including superseded rows."""
    dimension_counts: dict[str, Counter[int]]
    """For each vector field, the number of rows of each dimension."""
    _batches: list[tuple[Any, RowErrors]]
    """For each batch, its handle in `runner` and its superseded rows."""

    @classmethod
    def read(
        cls,
        records: Records,
        runner: Runner,
        error_log: RowErrorLog,
        *,
        for_storage: bool,
        screen: BatchValidator | None = None,
    ) -> Dataset:
        """Read and validate `records`, and cache their batches in `runner`.

        Args:
            records: The source to read.
            runner: Runs the tasks of this pass and of all later ones.
            error_log: Receives the errors of rejected and superseded rows.
            for_storage: Whether the rows will be written to a collection. If so, they need ids and get content hashes.
            screen: An additional validation step. A row that it rejects doesn't supersede an earlier row.
        """
        parts = records.iter_parts(sharded=runner.is_remote)
        loaders = (partial(_load_part, part, records.read_options, for_storage, screen) for part in parts)
        return cls.load(str(records), loaders, runner, error_log)

    @classmethod
    def load(cls, name: str, loaders: Iterable[Callable[[], Batch]], runner: Runner, error_log: RowErrorLog) -> Dataset:
        """Cache the batch that each of `loaders` returns. Of the rows that share an id, the last is used."""
        handles, summaries, loaded_count = [], [], 0
        with progress.track_progress("Reading") as show_progress:
            for handle, summary in runner.run_and_cache((partial(_load_and_summarize, load), []) for load in loaders):
                error_log.add(summary.errors)
                handles.append(handle)
                summaries.append(summary)
                show_progress(loaded_count := loaded_count + len(summary.id_hashes))
        superseded = _find_superseded_rows(summaries)
        row_count = loaded_count - sum(map(len, superseded))
        dimension_counts = {
            view: sum((summary.dimension_counts[view] for summary in summaries), Counter[int]())
            for view in VECTOR_FIELDS
        }
        image_count = sum(summary.image_count for summary in summaries)
        batches = list(zip(handles, superseded, strict=True))
        dataset = cls(name, runner, error_log, row_count, image_count, dimension_counts, batches)
        if any(superseded):
            list(dataset.map("Checking ids", len))  # logs the duplicate ids now, before anything is written
        return dataset

    def __len__(self) -> int:
        return self.row_count

    def map[T](self, progress_label: str, function: Callable[[Batch], T]) -> Iterator[T]:
        """Yield the result of `function` for each batch, in order, and log the rows that it rejects."""
        tasks: Iterator[Task[tuple[T, _TaskOutcome]]] = self._create_tasks(function)
        return self._track_results(progress_label, self.runner.run(tasks))

    def map_and_cache(self, progress_label: str, function: Callable[[Batch], Batch]) -> Dataset:
        """Return a dataset that caches `function`'s result for each batch, for work too slow to repeat in each pass."""
        handles = self._track_results(progress_label, self.runner.run_and_cache(self._create_tasks(function)))
        return replace(self, _batches=[(handle, {}) for handle in handles])

    def take_first_images(self, count: int) -> Dataset:
        """Return a dataset of the first `count` rows that have an image."""
        batches: list[Batch] = []
        for batch in self.map("Reading", lambda rows: rows.filter_rows(rows.get_image_mask())):
            batches.append(next(batch.split(count)))
            if not (count := count - len(batches[-1])):
                break
        return self.load(self.name, (partial(replace, batch) for batch in batches), self.runner, self.error_log)

    def _create_tasks[T](self, function: Callable[[Batch], T]) -> Iterator[Task[tuple[T, _TaskOutcome]]]:
        return ((partial(_apply_to_batch, function, superseded), [handle]) for handle, superseded in self._batches)

    def _track_results[T](self, progress_label: str, results: Iterator[tuple[T, _TaskOutcome]]) -> Iterator[T]:
        """Yield each task's result, after logging its row errors and advancing the progress bar."""
        processed_count = 0
        with progress.track_progress(progress_label, len(self)) as show_progress:
            for result, (row_count, errors) in results:
                self.error_log.add(errors)
                show_progress(processed_count := processed_count + row_count)
                yield result


type _TaskOutcome = tuple[int, list[RowError]]
"""The number of rows that a task processed, and their errors."""


def _apply_to_batch[T](function: Callable[[Batch], T], superseded: RowErrors, batch: Batch) -> tuple[T, _TaskOutcome]:
    """Call `function` on `batch` without its superseded rows."""
    batch = replace(batch, errors=[]).reject(superseded, superseded=True)
    return function(batch), (len(batch), batch.errors)


def _load_part(part: Part, read_options: ReadOptions, for_storage: bool, validate: BatchValidator | None) -> Batch:
    batch = validate_part(part, read_options, require_ids=for_storage, unique_ids=True)
    batch = validate(batch) if validate else batch
    return batch.with_content_hashes() if for_storage else batch


def _load_and_summarize(load: Callable[[], Batch]) -> tuple[Batch, _BatchSummary]:
    batch = load()
    dimension_counts = {view: Counter(get_list_lengths(batch[view].drop_null()).tolist()) for view in VECTOR_FIELDS}
    image_count = int(batch.get_image_mask().sum())
    return batch, _BatchSummary(
        batch.hash_distinct_ids(), np.array(batch["row"]), batch.source, image_count, dimension_counts, batch.errors
    )


def _find_superseded_rows(summaries: list[_BatchSummary]) -> list[RowErrors]:
    """Return, for each batch, the rows that a later row with the same id supersedes."""
    id_hashes = np.concatenate([np.empty(0, "S16"), *(summary.id_hashes for summary in summaries)])
    offsets = np.cumsum([0, *(len(summary.id_hashes) for summary in summaries)])
    order = np.lexsort(id_hashes.view(np.uint64).reshape(-1, 2).T)  # stable, so equal hashes stay in input order
    duplicate_mask = id_hashes[order[:-1]] == id_hashes[order[1:]]
    superseded: list[RowErrors] = [{} for _ in summaries]
    for earlier, later in zip(order[:-1][duplicate_mask].tolist(), order[1:][duplicate_mask].tolist(), strict=True):
        earlier_batch, later_batch = np.searchsorted(offsets, [earlier, later], "right") - 1
        later_summary = summaries[later_batch]
        source_prefix = "" if summaries[earlier_batch].source == later_summary.source else f"{later_summary.source}, "
        later_location = f"{source_prefix}row {later_summary.row_numbers[later - offsets[later_batch]]}"
        reason = f"comes again in {later_location}, which takes its place"
        superseded[earlier_batch][int(earlier - offsets[earlier_batch])] = "id", reason
    return superseded
