"""Benchmark text search and tag suggestions: python benchmarks/words.py DATA [STEP ...]. Needs the vision extra."""

import itertools
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import measure_seconds, print_row, run_steps, to_indicator_matrix, to_matrix
from photos import BaselineModel
from sklearn.preprocessing import normalize

from milvus_phh import Hit, ImageIndex
from milvus_phh.config import Config
from milvus_phh.contact_sheet import write_sheet
from milvus_phh.features import models
from milvus_phh.features.vision import DEFAULT_MODEL, VisionModel

PATCH_BY_VARIANT = {
    "milvus-phh": nullcontext(),
    # Simulate a CPU without fast bfloat16.
    "milvus-phh, without bfloat16": mock.patch.object(models, "has_fast_bfloat16", lambda: False),
}
PLACES = ["Rome", "Iceland", "Toronto", "New York", "São Paulo", "Nice", "Bath", "Reading", "Orange", "Turkey"]
ALBUMS = ["Wedding", "Summer trip", "Birthday 2018", "Road trip", "Erasmus"]
NON_ENGLISH_QUERIES = (
    "ein Hund springt ins Wasser",
    "Kinder spielen Fußball",
    "Fahrrad",
    "一个人在攀岩",
    "雪地里的狗",
    "滑板",
)


@contextmanager
def build_temporary_index(records: object) -> Iterator[ImageIndex]:
    """Yield a Lite index of `records`, whose embeddings must come from DEFAULT_MODEL."""
    config = Config.load(features={"embedding_model": DEFAULT_MODEL})
    with tempfile.TemporaryDirectory() as directory, ImageIndex(f"{directory}/words.db", config=config) as index:
        index.ingest(records)
        yield index


def compute_capped_recall(rankings: Iterable[list[str]], ground_truth: list[list[str]], min_k: int = 10) -> float:
    """Return the mean fraction of a query's relevant ids in its top k, out of those that can fit.

    For each query, k is the number of relevant ids, clamped to the range from `min_k` to 50.
    """
    pairs = (
        (ranking[: min(max(len(relevant_ids), min_k), 50)], relevant_ids)
        for ranking, relevant_ids in zip(rankings, ground_truth, strict=True)
    )
    return float(
        np.mean(
            [
                len({*top_ids} & {*relevant_ids}) / min(len(top_ids), len(relevant_ids))
                for top_ids, relevant_ids in pairs
            ]
        )
    )


def compare_text_ranking(data_directory: Path) -> None:
    """Compare text search with exact cosine search, both alone and with the records that have the tag ranked first."""
    print_row("Set", "Exact floats", "Tagged, then floats", "milvus-phh, the text's vector", "milvus-phh, the text")
    for dataset in ("corel5k", "nuswide-photos", "flickr8k"):
        table, queries = (pq.read_table(data_directory / dataset / f"{stem}.parquet") for stem in ("siglip", "queries"))
        ids, texts, vectors = (
            np.array(table["id"].to_pylist()),
            queries["text"].to_pylist(),
            to_matrix(queries, "embedding"),
        )
        cosines = normalize(vectors) @ normalize(to_matrix(table, "embedding")).T
        tag_matches = to_indicator_matrix(table["tags"], texts).T if "tags" in table.column_names else 0
        results = [ids[np.argsort(-scores)[:, :50]].tolist() for scores in (cosines, cosines + 2 * tag_matches)]
        with build_temporary_index(table) as index:
            for field, values in (("embedding", vectors), ("text", texts)):
                results.append([[hit.id for hit in index.search(**{field: value}, k=50)] for value in values])
        print_row(dataset, *(compute_capped_recall(rankings, queries["relevant"].to_pylist()) for rankings in results))


def compare_caption_search(data_directory: Path) -> None:
    """Compare embedding speed and caption recall, starting from the 1,000 image files of flickr8k."""
    image_directory, queries = (
        data_directory / "flickr8k/images",
        pq.read_table(data_directory / "flickr8k/queries.parquet"),
    )
    paths, ground_truth = (
        sorted(image_directory.iterdir()),
        [[Path(record_id).stem for record_id in ids] for ids in queries["relevant"].to_pylist()],
    )
    baseline, vectors = BaselineModel(DEFAULT_MODEL), []
    seconds = measure_seconds(lambda: vectors.extend(baseline.embed_images(paths)))
    rankings = [
        [paths[row].stem for row in order[:10]]
        for order in np.argsort(-to_matrix(queries, "embedding") @ normalize(vectors).T)
    ]
    print_row("Way", "Photos a second", "R@1", "R@10")
    print_row(
        "The model's own pipeline, float32",
        len(paths) / seconds,
        compute_capped_recall(rankings, ground_truth, 1),
        compute_capped_recall(rankings, ground_truth),
    )
    for variant, patch in PATCH_BY_VARIANT.items():
        VisionModel.from_name.cache_clear()
        with patch, tempfile.TemporaryDirectory() as directory, ImageIndex(f"{directory}/words.db") as index:
            seconds = measure_seconds(lambda index=index: index.ingest(image_directory))
            rankings = [[Path(hit.id).stem for hit in index.search(text=text)] for text in queries["text"].to_pylist()]
            print_row(
                variant,
                len(paths) / seconds,
                compute_capped_recall(rankings, ground_truth, 1),
                compute_capped_recall(rankings, ground_truth),
            )
            sheet_rows = [[(hit.file, "") for hit in index.search(text=text, k=6)] for text in NON_ENGLISH_QUERIES]
            write_sheet([(str(number), images) for number, images in enumerate(sheet_rows, 1)], "other-languages.png")


def measure_recall_by_tag_frequency(data_directory: Path) -> None:
    """On nuswide-photos, count the top 10 hits that have the query tag, relative to the maximum possible."""
    table, rng = pq.read_table(data_directory / "nuswide-photos/siglip.parquet"), np.random.default_rng(0)
    tag_counts = Counter(table["tags"].combine_chunks().flatten().to_pylist())
    print_row("Photos with the tag", "As a tag", "As text")
    with build_temporary_index(table) as index:
        for min_count, max_count in ((1, 2), (3, 9), (10, 49), (50, len(table))):
            tags = rng.permutation([tag for tag in tag_counts if min_count <= tag_counts[tag] <= max_count])[
                :60
            ].tolist()
            result_sets = [index.search(tags=[tag]) for tag in tags], [index.search(text=tag) for tag in tags]
            recall_sets = (
                [
                    sum(tag in hit.tags for hit in hits) / min(tag_counts[tag], 10)
                    for tag, hits in zip(tags, results, strict=True)
                ]
                for results in result_sets
            )
            print_row(f"{min_count} to {max_count}", *(float(np.mean(recalls)) for recalls in recall_sets))


def compare_tag_suggestions(data_directory: Path) -> None:
    """Compare the precision of the top 3 suggested tags on held-out images. Each peer is tuned on those images."""
    baseline = BaselineModel(DEFAULT_MODEL)
    print_row("Set", "Vote of the nearest floats", "Zero-shot", "milvus-phh")
    for dataset in ("corel5k", "nuswide-photos"):
        table = pq.read_table(data_directory / dataset / "siglip.parquet")
        table = table.take(np.random.default_rng(0).permutation(len(table)))
        tagged_mask = np.array([bool(tags) for tags in table["tags"].to_pylist()])
        query_mask = tagged_mask & (np.cumsum(tagged_mask) <= 250)
        queries, database = table.filter(pa.array(query_mask)), table.filter(pa.array(~query_mask))
        tagged_records = database.filter(pa.array(tagged_mask[~query_mask]))
        vocabulary = [
            tag for tag, _ in Counter(tagged_records["tags"].combine_chunks().flatten().to_pylist()).most_common()
        ]
        ground_truth, tag_matrix, query_vectors = (
            to_indicator_matrix(queries["tags"], vocabulary),
            to_indicator_matrix(tagged_records["tags"], vocabulary),
            normalize(to_matrix(queries, "embedding")),
        )

        def compute_top_precision(scores: np.ndarray, ground_truth: np.ndarray = ground_truth) -> float:
            return float(np.take_along_axis(ground_truth, np.argsort(-scores, kind="stable")[:, :3], axis=1).mean())

        neighbours = np.argsort(-query_vectors @ normalize(to_matrix(tagged_records, "embedding")).T)
        vote_precision = max(
            compute_top_precision(tag_matrix[neighbours[:, :k]].sum(axis=1)) for k in (3, 5, 10, 20, 50)
        )
        tag_cosines = (
            query_vectors
            @ normalize(baseline.embed_texts([f"this is a photo of {tag}." for tag in vocabulary[:400]])).T
        )
        zero_shot_precision = max(
            compute_top_precision(tag_cosines[:, :tag_count]) for tag_count in (25, 50, 100, 200, 400)
        )
        with build_temporary_index(database) as index:
            suggestions = [index.suggest_tags(embedding=vector, k=3) for vector in query_vectors]
        phh_precisions = [
            len({*suggested} & {*expected}) / 3
            for suggested, expected in zip(suggestions, queries["tags"].to_pylist(), strict=True)
        ]
        print_row(dataset, vote_precision, zero_shot_precision, float(np.mean(phh_precisions)))


def add_random_metadata(table: pa.Table, **choices_by_name: Sequence[str]) -> pa.Table:
    rng = np.random.default_rng(0)
    for name, choices in choices_by_name.items():
        table = table.append_column(name, pa.array(rng.choice(choices, len(table))))
    return table


def compute_precision(hits: list[Hit], relevant_ids: Iterable[str]) -> float:
    return len({hit.id for hit in hits}.intersection(relevant_ids)) / 10


def compare_place_queries(data_directory: Path) -> None:
    """On nuswide-photos with random places, albums and dates, compare words with the same search by `where`."""
    table, queries = (
        pq.read_table(data_directory / f"nuswide-photos/{stem}.parquet") for stem in ("siglip", "queries")
    )
    days = np.arange("2015-01-01", "2025-01-01", dtype="datetime64[D]").astype(str)
    table = add_random_metadata(table, place=PLACES, album=ALBUMS, taken=days)
    records = table.select(["id", "place", "album", "taken"]).to_pylist()
    with build_temporary_index(table) as index:
        precisions = []
        for query, place in zip(queries.to_pylist() * 3, itertools.cycle(PLACES), strict=False):
            relevant_ids = {row["id"] for row in records if row["place"] == place} & {*query["relevant"]}
            results = (
                index.search(text=query["text"], where={"place": place}),
                *(index.search(text=f"{query['text']} in {typed}") for typed in (place, place.lower())),
            )
            precisions.append([compute_precision(hits, relevant_ids) for hits in results])
        print_row("P@10", "With where", "SUBJECT in Place", "In lower case")
        print_row("", *np.mean(precisions, axis=0).tolist())
        texts_by_name = {
            "place": {place: place for place in PLACES},
            "album": {album.lower(): album for album in ALBUMS},
            "taken": {"2021": "2021", "photos from 2017": "2017", "May 2019": "2019-05", "march 2016": "2016-03"},
        }
        for name, prefix_by_text in texts_by_name.items():
            shares = [
                sum(hit.metadata[name].startswith(prefix) for hit in index.search(text=text))
                / min(sum(row[name].startswith(prefix) for row in records), 10)
                for text, prefix in prefix_by_text.items()
            ]
            print_row(f"Share of the first ten, for {name} alone", float(np.mean(shares)))


def compare_exclusions(data_directory: Path) -> None:
    """For classes of which at least 30% of A is also B, compare the share of the first ten that is A and not B."""
    print_row("Set", "Pairs", "A", "A without B")
    for dataset in ("nuswide-photos", "corel5k"):
        queries = pq.read_table(data_directory / dataset / "queries.parquet").to_pylist()
        ids = {query["text"]: {*query["relevant"]} for query in queries}
        pairs = [(a, b) for a, b in itertools.permutations(ids, 2) if len(ids[a] & ids[b]) >= 0.3 * len(ids[a])]
        pairs = [(a, b) for a, b in pairs if len(ids[a] - ids[b]) >= 10]
        with build_temporary_index(pq.read_table(data_directory / dataset / "siglip.parquet")) as index:
            precisions = [
                [compute_precision(index.search(text=text), ids[a] - ids[b]) for text in (a, f"{a} without {b}")]
                for a, b in pairs
            ]
        print_row(dataset, len(pairs), *np.mean(precisions, axis=0).tolist())


def compare_ordinary_place_names(data_directory: Path) -> None:
    """Measure caption R@10 on flickr8k, without and with places that are named like frequent words of captions."""
    table, queries = (pq.read_table(data_directory / f"flickr8k/{stem}.parquet") for stem in ("siglip", "queries"))
    texts = queries["text"].to_pylist()
    word_counts = Counter(word for text in texts for word in text.title().split() if len(word) > 2)
    places = [*PLACES, *(word for word, _ in word_counts.most_common(200))]
    for label, records in (("No places", table), (f"{len(places)} places", add_random_metadata(table, place=places))):
        with build_temporary_index(records) as index:
            rankings = [[hit.id for hit in index.search(text=text)] for text in texts]
        print_row(label, compute_capped_recall(rankings, queries["relevant"].to_pylist()))


def measure_text_latency(data_directory: Path) -> None:
    """Time text search. No query is repeated, so each one runs the text model instead of hitting a cache."""
    texts = iter(pq.read_table(data_directory / "flickr8k/queries.parquet")["text"].to_pylist()[::-1])
    for dataset, variant in itertools.product(("corel5k", "nuswide-photos"), PATCH_BY_VARIANT):
        with (
            PATCH_BY_VARIANT[variant],
            build_temporary_index(pq.read_table(data_directory / dataset / "siglip.parquet")) as index,
        ):
            print_row(
                dataset,
                variant,
                f"{1000 * measure_seconds(lambda index=index: index.search(text=next(texts) + '!'), 31):.0f} ms",
            )


if __name__ == "__main__":
    run_steps(
        __doc__,
        {
            "latency": measure_text_latency,
            "ranking": compare_text_ranking,
            "captions": compare_caption_search,
            "places": compare_place_queries,
            "exclusions": compare_exclusions,
            "ordinary_places": compare_ordinary_place_names,
            "rare_tags": measure_recall_by_tag_frequency,
            "suggestions": compare_tag_suggestions,
        },
    )
