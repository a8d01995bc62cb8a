"""The evaluation protocol: shuffle, hold out queries, train each hasher on the rest, score its searches and codes."""

import dataclasses
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from milvus_phh import hashers as registry
from milvus_phh import progress
from milvus_phh.encoding import trainer
from milvus_phh.encoding.encoder import Encoder
from milvus_phh.encoding.training_config import TrainingConfig
from milvus_phh.errors import InputError, PHHError
from milvus_phh.evaluation import ground_truth, metrics
from milvus_phh.features import Featurizer, VisualInput, Vocabulary
from milvus_phh.features.embedder import Embedder, EmbedderClient, create_client
from milvus_phh.features.vocabulary import count_terms
from milvus_phh.matrices import Array
from milvus_phh.operations.holdout import HoldoutEvaluation, QueryResults
from milvus_phh.pipeline import Dataset, LocalRunner, RowErrorLog
from milvus_phh.records import Batch, Source, read_records
from milvus_phh.records.batch import get_list_lengths

logger = logging.getLogger(__name__)

PRECISION_CUTOFFS = (50, 100, 150)
MAX_QUERIES = 1000
MIN_ROWS = 20
TIE_TOLERANCE = 0.01


@dataclass(frozen=True)
class Result:
    """The scores of one hasher at one code length and one λ."""

    hasher: str
    bits: int
    visual_weight: float | None
    scores: dict[str, float]
    """By metric name: the score of each query type; in Hamming order, P@50, P@100, P@150 and mAP if there are labels,
    and F1 and AUC; recall and bytes if there are vectors; training and encoding time in seconds."""
    per_class: dict[str, float]
    """For each label, the mean P@50 of the queries that have it."""
    precision_recall_curve: tuple[list[float], list[float]]
    """The precision and the recall of Euclidean neighbours at each Hamming radius."""
    query_results: dict[str, QueryResults]
    """By query type. Empty if the searches could not run."""

    @property
    def overall_score(self) -> float:
        """The mean score of the query types, or the first of `scores` if no search ran."""
        search_scores = [results.score for results in self.query_results.values()]
        return float(np.mean(search_scores or [*self.scores.values()][:1]))

    @property
    def name(self) -> str:
        return self.hasher + ("" if self.visual_weight is None else f" λ={self.visual_weight:g}")

    def summary(self) -> dict[str, Any]:
        """Return the settings and the scores as a JSON-serializable dict."""
        settings = {"hasher": self.hasher, "bits": self.bits, "lambda": self.visual_weight}
        return settings | {"mean": self.overall_score} | self.scores | {"per_class": self.per_class}


@dataclass(frozen=True)
class Split:
    """The records, divided into queries and a database, with the ground truth that relates the two."""

    queries: Batch
    database: Batch
    visual: VisualInput | None
    neighbour_mask: Array
    """(queries, database rows): whether the pair are Euclidean neighbours."""
    shared_label_mask: Array | None
    """(queries, labelled database rows), or None without labels. Labelled rows come first in `database`."""
    query_indices_by_label: dict[str, Array]
    holdout: HoldoutEvaluation
    notes: list[str]
    """Sentences that tell the user which hits count as relevant."""


@dataclass(frozen=True)
class Evaluation:
    source: str
    split: Split
    results: list[Result]
    skip_messages: list[str]
    """One message for each configuration that could not be trained."""

    @property
    def leaders(self) -> list[Result]:
        """The results whose `overall_score` is within `TIE_TOLERANCE` of the highest, in descending order."""
        ranked = sorted(self.results, key=lambda result: -result.overall_score)
        return [result for result in ranked if result.overall_score >= ranked[0].overall_score - TIE_TOLERANCE]

    @property
    def best(self) -> Result:
        return self.leaders[0]

    @property
    def swap_command(self) -> str:
        """The shell command that switches a collection to the best hasher."""
        weight = self.best.visual_weight
        comment = "" if weight is None else f"  # with visual_weight = {weight:g} under [hasher] in the config"
        return f"milvus-phh swap --hasher {self.best.hasher} --bits {self.best.bits}{comment}"


def evaluate(
    records: Source,
    hashers: Sequence[str] = ("phh", "itq", "lsh"),
    bits: Sequence[int] = (256,),
    lambdas: Sequence[float] = (),
    *,
    report: RowErrorLog | None = None,
    embedder: Embedder | EmbedderClient | None = None,
    **settings: Any,
) -> Evaluation:
    """Score each hasher at each code length, and phh-w at each λ. All records are loaded into memory.

    Args:
        records: The records to split into queries and a database.
        hashers: The names of the hashers to compare.
        bits: The code lengths.
        lambdas: The values of `visual_weight`, for the hashers that have that option.
        report: The log that receives the errors of invalid rows.
        embedder: Your own model for the photos.
        **settings: The settings of `train`. A hasher option applies only to the hashers that have it.

    Raises:
        InputError: If a setting applies to no hasher, there are too few rows, or no hasher can be trained.
    """
    base_config = TrainingConfig.from_settings(**settings)
    training_configs = list(_iter_training_configs(base_config, [name.lower() for name in hashers], bits, lambdas))
    source = read_records(records)
    with LocalRunner() as runner, trainer.open_temporary_cache(runner.run_on_all_workers) as cache:
        dataset = Dataset.read(source, runner, report or RowErrorLog(), for_storage=False)
        visual = trainer.choose_visual(dataset, training_configs[0], cache, create_client(embedder))
        batches = list(dataset.map("Reading", partial(Featurizer(Vocabulary([]), visual).prepare, cache=cache)))
    split = _split_records(
        replace(batches[0], table=pa.concat_batches([batch.table for batch in batches])),
        visual,
        training_configs[0].create_hasher().seed,
    )
    results, skip_messages = [], []
    with progress.track_progress("Evaluating", len(training_configs)) as show_progress:
        for completed_count, training_config in enumerate(training_configs, 1):
            try:
                results.append(_train_and_score(training_config, split))
            except InputError as error:
                skip_messages.append(
                    f"Skipped {training_config.hasher} with {training_config.settings['bits']} bits: {error}"
                )
                logger.warning("%s", skip_messages[-1])
            show_progress(completed_count)
    if not results:
        raise InputError(f"None of the hashers ({', '.join(hashers)}) could be trained on these records.")
    return Evaluation(str(source), split, results, skip_messages)


def _iter_training_configs(
    base_config: TrainingConfig, hasher_names: list[str], bits: Sequence[int], lambdas: Sequence[float]
) -> Iterator[TrainingConfig]:
    """Yield a validated config for each combination of hasher, code length and λ."""
    option_names = {
        name: {field.name for field in dataclasses.fields(registry.get_hasher_class(name))} for name in hasher_names
    }
    if not (hasher_names and bits):
        raise InputError(f"`hashers` and `bits` each need at least one value, got {hasher_names} and {list(bits)}.")
    if lambdas and not any("visual_weight" in options for options in option_names.values()):
        raise InputError(
            f"None of the hashers ({', '.join(hasher_names)}) has the setting visual_weight. `lambdas` is for phh-w."
        )
    if unused_settings := set(base_config.settings).difference(*option_names.values()):
        raise InputError(f"None of the hashers ({', '.join(hasher_names)}) has the setting {min(unused_settings)}.")
    for name in hasher_names:
        options = option_names[name]
        weight_settings = [{"visual_weight": weight} for weight in lambdas if "visual_weight" in options] or [{}]
        for code_length in bits:
            for weight_setting in weight_settings:
                settings = {key: value for key, value in base_config.settings.items() if key in options}
                config = replace(base_config, hasher=name, settings=settings | weight_setting | {"bits": code_length})
                config.create_hasher()  # rejects invalid settings before any records are read
                yield config


def _split_records(batch: Batch, visual: VisualInput | None, seed: int) -> Split:
    """Shuffle `batch` and hold out queries: a fifth of its labelled rows, or of all rows if none has a label."""
    batch, notes = ground_truth.resolve_labels(batch)
    if len(batch) < MIN_ROWS:
        raise InputError(f"Evaluation needs at least {MIN_ROWS} rows, got {len(batch)}.")
    rng, labelled_mask = np.random.default_rng(seed), get_list_lengths(batch["labels"]) > 0
    labelled_indices = rng.permutation(np.flatnonzero(labelled_mask))
    unlabelled_indices = rng.permutation(np.flatnonzero(~labelled_mask))
    if 0 < len(labelled_indices) < MIN_ROWS:
        raise InputError(f"Evaluation needs at least {MIN_ROWS} labelled rows or none, got {len(labelled_indices)}.")
    query_count = min(MAX_QUERIES, (len(labelled_indices) or len(batch)) // 5)
    query_indices, database_indices = np.split(np.concatenate([labelled_indices, unlabelled_indices]), [query_count])
    label_matrix, class_names = ground_truth.build_label_matrix(batch["labels"])
    shared_label_mask = (
        ground_truth.get_shared_label_mask(label_matrix[query_indices], label_matrix[labelled_indices[query_count:]])
        if len(labelled_indices)
        else None
    )
    if shared_label_mask is not None and shared_label_mask.mean() > 0.9:
        notes.append("Over 90% of the pairs of rows share a label, so the labels can't distinguish the hashers.")
    class_members = label_matrix[query_indices].T.tolil().rows
    query_indices_by_label = {
        name: np.array(members) for name, members in sorted(zip(class_names, class_members, strict=True)) if members
    }

    # Removing the labels guarantees that no hasher trains on them.
    unlabelled_batch = batch.with_columns(labels=pa.nulls(len(batch), batch["labels"].type))
    queries, database = (
        replace(unlabelled_batch, table=unlabelled_batch.table.take(indices), errors=[])
        for indices in (query_indices, database_indices)
    )
    featurizer = Featurizer(Vocabulary.from_counts(count_terms(database), registry.Hasher.max_tags), visual)
    if not (query_views := featurizer.build_views(queries)):
        raise InputError("There are no features to train on: no record has tags, a photo or a vector.")
    neighbour_mask = ground_truth.find_euclidean_neighbours(query_views, featurizer.build_views(database))
    label_sets = [set(labels) for labels in batch["labels"].to_pylist()]
    if len(labelled_indices):
        holdout = HoldoutEvaluation.from_labels(
            queries,
            [label_sets[index] for index in query_indices],
            database,
            [label_sets[index] for index in database_indices],
        )
    else:
        holdout = HoldoutEvaluation.from_tags(queries, database)
    return Split(queries, database, visual, neighbour_mask, shared_label_mask, query_indices_by_label, holdout, notes)


def _run_searches(encoder: Encoder, holdout: HoldoutEvaluation) -> tuple[dict[str, QueryResults], dict[str, float]]:
    """Return the results of each query type, and the recall and size metrics if the records have vectors."""
    try:
        with holdout.open_collection(encoder) as live:
            recall = holdout.measure_recall(live)
            query_results = holdout.run_queries(live, recall)
    except PHHError as error:  # for example, Milvus Lite is not installed
        logger.warning("Skipped the search scores: %s", error)
        return {}, {}
    if not (recall and (visual := encoder.featurizer.visual)):
        return query_results, {}
    sizes = {"bytes": encoder.search_bytes, "float_bytes": 4 * visual.width}
    return query_results, {"recall@10": recall.default, "exact_recall@10": recall.exact, **sizes}


def _train_and_score(training_config: TrainingConfig, split: Split) -> Result:
    start_time = time.perf_counter()
    with LocalRunner() as runner:
        loaders = (partial(replace, chunk) for chunk in split.database.split(4096))
        dataset = Dataset.load("the records", loaders, runner, RowErrorLog())
        encoder = trainer.fit_encoder(dataset, training_config, split.visual)
    trained_time = time.perf_counter()
    query_codes, database_codes = (
        np.vstack([encoder.compute_codes(encoder.featurizer.build_views(chunk)) for chunk in batch.split(4096)])
        for batch in (split.queries, split.database)
    )
    timings = {"train_seconds": trained_time - start_time, "encode_seconds": time.perf_counter() - trained_time}

    histograms = np.zeros((4, len(query_codes), encoder.bits + 1))
    for query_index, code in enumerate(query_codes):
        distances = metrics.compute_hamming_distances(code, database_codes)
        relevant_mask = np.empty(0, bool) if split.shared_label_mask is None else split.shared_label_mask[query_index]
        neighbour_distances = distances[split.neighbour_mask[query_index]]
        labelled_distances = distances[: len(relevant_mask)]
        subsets = distances, neighbour_distances, labelled_distances, labelled_distances[relevant_mask]
        histograms[:, query_index] = [metrics.count_by_distance(subset, encoder.bits) for subset in subsets]
    counts, neighbour_counts, labelled_counts, relevant_counts = histograms
    query_results, vector_metrics = _run_searches(encoder, split.holdout)
    scores, per_class = {query_type: results.score for query_type, results in query_results.items()}, {}
    if split.shared_label_mask is not None:
        precisions = {k: metrics.compute_precision_at(k, labelled_counts, relevant_counts) for k in PRECISION_CUTOFFS}
        scores |= {f"P@{k}": float(values.mean()) for k, values in precisions.items()}
        scores["mAP"] = float(metrics.compute_average_precision(labelled_counts, relevant_counts).mean())
        per_class = {
            label: float(precisions[PRECISION_CUTOFFS[0]][indices].mean())
            for label, indices in split.query_indices_by_label.items()
        }
    scores["F1"] = metrics.compute_best_f1(counts, neighbour_counts)
    scores["AUC"] = metrics.compute_auc(counts, neighbour_counts)
    scores |= vector_metrics | timings
    precision, recall = metrics.compute_precision_recall(counts, neighbour_counts)
    curve = precision.tolist(), recall.tolist()
    visual_weight = getattr(encoder.hasher, "visual_weight", None)
    return Result(encoder.header.hasher, encoder.bits, visual_weight, scores, per_class, curve, query_results)
