"""Measure retrieval quality: python benchmarks/quality.py DATA [STEP ...]

Labels are used only for scoring. Each split holds out a fifth of the labelled rows, at most 1,000, as queries.
"""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import peers
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from common import get_frequent_tags, print_row, run_steps, to_indicator_matrix, to_matrix
from sklearn.preprocessing import normalize

from milvus_phh import ImageIndex, hashers, train
from milvus_phh.evaluation import evaluate, metrics

DATASETS = (
    "corel5k/embedded",
    "corel5k/records",
    "mirflickr25k-tags/records",
    "nuswide-photos/embedded",
    "nuswide-photos/records",
)
SEEDS, CODE_LENGTHS = (0, 1, 2), (16, 32, 64, 128, 256)


class Split:
    """A random split of the labelled rows into `queries` and `database`, without their labels and files.

    Attributes:
        relevant_mask: Shape (len(queries), len(database)). True where the two rows share a label.
        row_by_id: The row index of each record in `database`.
    """

    def __init__(self, table: pa.Table, seed: int) -> None:
        table = table.filter(pc.greater(pc.list_value_length(table["labels"]), 0))
        table = table.take(np.random.default_rng(seed).permutation(len(table)))
        labels = to_indicator_matrix(table["labels"], pc.unique(pc.list_flatten(table["labels"])).to_pylist())
        query_count, table = (
            min(1000, len(table) // 5),
            table.select([column for column in table.column_names if column not in ("labels", "file")]),
        )
        self.queries, self.database = table[:query_count], table[query_count:]
        self.relevant_mask = labels[:query_count] @ labels[query_count:].T > 0
        self.row_by_id = {record_id: row for row, record_id in enumerate(self.database["id"].to_pylist())}

    def iterate_query_sets(self) -> Iterator[tuple[str, pa.Table, np.ndarray]]:
        """Yield the name, the queries and the relevance mask of each query type."""
        yield "all views", self.queries, self.relevant_mask
        if {"embedding", "tags"} <= {*self.queries.column_names}:
            yield "photo only", self.queries.drop_columns("tags"), self.relevant_mask
            tagged_mask = to_indicator_matrix(self.queries["tags"], get_frequent_tags(self.database)).any(axis=1)
            yield (
                "tags only",
                self.queries.filter(tagged_mask).drop_columns("embedding"),
                self.relevant_mask[tagged_mask],
            )


def compute_precision_at_50(query_codes: np.ndarray, database_codes: np.ndarray, relevant_mask: np.ndarray) -> float:
    """Return the mean P@50 of ranking the packed `database_codes` by Hamming distance to each query."""
    distance_rows, bits = (
        [metrics.compute_hamming_distances(code, database_codes) for code in query_codes],
        8 * database_codes.shape[1],
    )
    counts = np.array([metrics.count_by_distance(distances, bits) for distances in distance_rows])
    relevant_counts = np.array(
        [
            metrics.count_by_distance(distances[row_mask], bits)
            for distances, row_mask in zip(distance_rows, relevant_mask, strict=True)
        ]
    )
    return float(metrics.compute_precision_at(50, counts, relevant_counts).mean())


def compare_code_lengths(data_directory: Path) -> None:
    """Compare P@50 in Hamming order with faiss ITQ at each code length, averaged over three splits."""
    print_row(
        "Set, query",
        *(f"phh {bits}" for bits in CODE_LENGTHS),
        *(f"ITQ {bits}" for bits in CODE_LENGTHS),
        "worst step",
    )
    tables = {dataset: pq.read_table(data_directory / f"{dataset}.parquet") for dataset in DATASETS}
    tables |= {f"{dataset}, no tags": tables[dataset].drop_columns("tags") for dataset in (DATASETS[1], DATASETS[4])}
    print_precision_by_length(tables)


def print_precision_by_length(tables: dict[str, pa.Table]) -> None:
    for dataset, table in tables.items():
        scores: dict[str, np.ndarray] = {}
        for seed in SEEDS:
            split = Split(table, seed)
            peer = peers.FaissITQ(split.database)
            for column, bits in enumerate(CODE_LENGTHS):
                encoder = train(split.database, bits=bits)
                peer.train(features := peer.build_features(split.database), bits)
                phh_codes, peer_codes = encoder.encode(split.database), peer.encode(features)
                for query_type, queries, relevant_mask in split.iterate_query_sets():
                    scores.setdefault(query_type, np.zeros((len(SEEDS), 2, len(CODE_LENGTHS))))[seed, :, column] = (
                        compute_precision_at_50(encoder.encode(queries), phh_codes, relevant_mask),
                        compute_precision_at_50(peer.encode(peer.build_features(queries)), peer_codes, relevant_mask),
                    )
        for query_type, values in scores.items():
            print_row(f"{dataset}, {query_type}", *values.mean(axis=0).ravel(), f"{np.diff(values[:, 0]).min():+.3f}")


def evaluate_reranking(data_directory: Path) -> None:
    """Compare precision with and without reranking, through Milvus Lite, on the first split.

    The exact float baseline uses only the embedding.
    """
    print_row("Set, query", "P@50 Hamming", "P@50 re-ranked", "P@10 Hamming", "P@10 re-ranked", "P@10 exact floats")
    for dataset in DATASETS:
        split = Split(pq.read_table(data_directory / f"{dataset}.parquet"), 0)
        with tempfile.TemporaryDirectory() as directory, ImageIndex(f"{directory}/quality.db") as index:
            index.ingest(split.database)
            for query_type, queries, relevant_mask in split.iterate_query_sets():
                ground_truth, cells = dict(zip(queries["id"].to_pylist(), relevant_mask, strict=True)), []
                for k, rerank in ((50, False), (50, True), (10, False), (10, True)):
                    results = index.search_many(queries, k=k, rerank=rerank)
                    hit_mask = [
                        ground_truth[query_id][split.row_by_id[hit.id]] for query_id, hits in results for hit in hits
                    ]
                    cells.append(float(np.mean(hit_mask)))
                if "embedding" in queries.column_names:
                    cosines = to_matrix(queries, "embedding") @ normalize(to_matrix(split.database, "embedding")).T
                    cells.append(float(np.take_along_axis(relevant_mask, np.argsort(-cosines)[:, :10], axis=1).mean()))
                print_row(f"{dataset}, {query_type}", *cells)


def compare_recall(data_directory: Path) -> None:
    """Compare recall@10 against exact cosine search, for 300 held-out rows of tiny-imagenet."""
    table = pq.read_table(data_directory / "tiny-imagenet/vectors", columns=["embedding"])
    queries, database = np.split(np.random.default_rng(0).permutation(normalize(to_matrix(table, "embedding"))), [300])
    ground_truth = [np.argsort(-(database @ query))[:10] for query in queries]

    def compute_recall(results: Iterable) -> float:
        return float(np.mean([np.isin(expected, rows) for expected, rows in zip(ground_truth, results, strict=True)]))

    print_row("Method", "Bytes", "Recall@10")
    for bits in (None, 256):
        with tempfile.TemporaryDirectory() as directory, ImageIndex(f"{directory}/quality.db") as index:
            index.ingest(pa.table({"id": np.arange(len(database)), "embedding": list(database)}), bits=bits)
            for method, byte_count, options in [
                ("milvus-phh, code alone", index.encoder.dim // 8, {"rerank": False}),
                ("milvus-phh", index.encoder.search_bytes, {}),
                ("milvus-phh, exact", index.encoder.search_bytes, {"exact": True}),
            ]:
                print_row(
                    method,
                    byte_count,
                    compute_recall([int(hit.id) for hit in hits] for _, hits in index.search_many(queries, **options)),
                )
    factories = [("RaBitQ", f"RR,RaBitQ{bits}") for bits in ("", 2, 3, 4)]
    for method, factory in factories + [("OPQ", f"OPQ{size},PQ{size}np") for size in (32, 96, 192)]:
        byte_count, results = peers.search_faiss_index(database, queries, factory)
        print_row(method, byte_count, compute_recall(results))


def measure_self_retrieval(data_directory: Path) -> None:
    """Measure how often a stored, tagged record ranks first when the query is only its BoW vector."""
    table = pq.read_table(data_directory / "corel5k/records.parquet")
    with tempfile.TemporaryDirectory() as directory, ImageIndex(f"{directory}/quality.db") as index:
        index.ingest(table)
        results = index.search_many(table.select(["id", "bow"]).take(np.arange(0, len(table), 5)))
        print_row("corel5k, words", float(np.mean([hits[0].id == query_id for query_id, hits in results])))


def evaluate_view_weights(data_directory: Path) -> None:
    """Compare learned and fixed view weights by P@50 at 32 bits on corel5k, with one view replaced by noise."""
    table, rng = pq.read_table(data_directory / f"{DATASETS[0]}.parquet"), np.random.default_rng(0)
    all_tags = pc.list_flatten(table["tags"]).to_pylist()
    noise = {
        "tags": [[all_tags[index] for index in rng.integers(len(all_tags), size=4)] for _ in range(len(table))],
        "embedding": list(rng.standard_normal((len(table), 384), np.float32)),
    }
    print_row("Noise in", "learned weights", "fixed shares", "without that view")
    for view, values in noise.items():
        noisy_table, cells = table.drop_columns(view).append_column(view, pa.array(values)), []
        for records, learn_weights in ((noisy_table, True), (noisy_table, False), (table.drop_columns(view), True)):
            split = Split(records, 0)
            encoder = train(split.database, bits=32, learn_weights=learn_weights)
            cells.append(
                compute_precision_at_50(
                    encoder.encode(split.queries), encoder.encode(split.database), split.relevant_mask
                )
            )
        print_row(view, *cells)


def compare_hashers(data_directory: Path) -> None:
    """Score every hasher at 32 bits with `evaluate`."""
    datasets = [dataset for dataset in DATASETS if dataset.endswith("records")]
    results_by_dataset = [
        evaluate(data_directory / f"{dataset}.parquet", hashers.list_hasher_names(), [32]).results
        for dataset in datasets
    ]
    print_row(
        "Hasher",
        *(f"{dataset.split('/')[0]} {metric}" for dataset in datasets for metric in ("P@50", "F1", "AUC")),
        "train, s",
    )
    for results in zip(*results_by_dataset, strict=True):
        cells = (result.scores[metric] for result in results for metric in ("P@50", "F1", "AUC"))
        print_row(results[0].hasher, *cells, f"{results[0].scores['train_seconds']:.1f}")
    bow_table = pq.read_table(data_directory / "corel5k/records.parquet").drop_columns(["tags", "file"])
    print_row("corel5k's words alone", "trim", "F1", "AUC")
    for trim in (0, 0.03):
        for result in evaluate(bow_table, ["sh", "ssh"], [32], trim=trim).results:
            print_row(result.hasher, trim, result.scores["F1"], result.scores["AUC"])
    print_row(
        "Features an axis",
        float(np.count_nonzero(train(bow_table, "ssh", 32).hasher.compute_feature_importances()["bow"], axis=0).mean()),
    )


if __name__ == "__main__":
    run_steps(
        __doc__,
        {
            "recall": compare_recall,
            "lengths": compare_code_lengths,
            "reranking": evaluate_reranking,
            "itself": measure_self_retrieval,
            "weights": evaluate_view_weights,
            "every_hasher": compare_hashers,
        },
    )
