"""Benchmark the features of a feed: python benchmarks/feed.py DATA [STEP ...].

With tests/with_server.py, `speed` uses the server and its collection from `indexes.py build`, if that exists. `copies`
needs the vision extra.
"""

import io
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from common import SERVER, TOKEN, measure_seconds, print_row, run_steps, to_matrix
from indexes import Workload
from PIL import Image, ImageDraw
from sklearn.preprocessing import normalize

from milvus_phh import ImageIndex

EXAMPLE_COUNT, DRAW_COUNT, PAIR_COUNT = 5, 600, 200
RENAMED_ROWS = 10_000
STORED_PHOTOS, TESTED_PHOTOS = 600, 60


def list_label_classes(dataset_directory: Path, ids: np.ndarray) -> list[np.ndarray]:
    """Return the indices in `ids` of each label that 20 photos have."""
    records = pq.read_table(dataset_directory / "records.parquet", columns=["id", "labels"]).to_pylist()
    labels = sorted({label for record in records for label in record["labels"]})
    id_lists = ([record["id"] for record in records if label in record["labels"]] for label in labels)
    return [np.flatnonzero(np.isin(ids, members)) for members in id_lists if len(members) >= 20]


def measure_examples(data_directory: Path) -> None:
    """P@10 from five relevant photos and the five nearest wrong ones; and from three and two of unrelated classes."""
    print_row("Set", "Method", "P@10", "Two subjects: P@10", "Both have a hit", "Both have two")
    for dataset in ("corel5k", "nuswide-photos"):
        table = pq.read_table(data_directory / dataset / "siglip.parquet")
        queries = pq.read_table(data_directory / dataset / "queries.parquet")
        ids, vectors, rng = np.array(table["id"]), normalize(to_matrix(table, "embedding")), np.random.default_rng(7)
        classes = [np.flatnonzero(np.isin(ids, relevant)) for relevant in queries["relevant"].to_pylist()]
        draws = []
        for members in itertools.islice(itertools.cycle(classes), DRAW_COUNT):
            liked = rng.choice(members, EXAMPLE_COUNT, replace=False)
            order = np.argsort(-vectors @ vectors[liked].mean(axis=0))
            draws.append((members, liked, order[~np.isin(order, members)][:EXAMPLE_COUNT]))
        subjects = list_label_classes(data_directory / dataset, ids)
        pairs = ([subjects[index] for index in rng.choice(len(subjects), 2, replace=False)] for _ in itertools.count())
        mixed_draws = [
            (first, second, np.r_[rng.choice(first, 3, replace=False), rng.choice(second, 2, replace=False)])
            for first, second in itertools.islice((pair for pair in pairs if not np.isin(*pair).any()), PAIR_COUNT)
        ]
        with tempfile.TemporaryDirectory() as directory, ImageIndex(f"{directory}/feed.db") as index:
            index.ingest(table)

            def search_floats(liked: np.ndarray, disliked: np.ndarray, ids=ids, vectors=vectors) -> np.ndarray:
                order = np.argsort(-vectors @ vectors[liked].mean(axis=0))
                return ids[order[~np.isin(order, [*liked, *disliked])][:10]]

            def search_examples(liked: np.ndarray, disliked: np.ndarray, ids=ids, index=index) -> list[str]:
                return [hit.id for hit in index.search(positive=ids[liked], negative=ids[disliked])]

            for method, search in (("mean of the liked floats", search_floats), ("milvus-phh", search_examples)):
                precision = np.mean(
                    [np.isin(search(*examples), ids[members]).sum() / 10 for members, *examples in draws]
                )
                results = [(search(liked, np.empty(0, int)), subjects) for *subjects, liked in mixed_draws]
                counts = np.array([[np.isin(hits, ids[rows]).sum() for rows in subjects] for hits, subjects in results])
                shares = [(counts.min(axis=1) >= count).mean() for count in (1, 2)]
                print_row(dataset, method, precision, counts.sum(axis=1).mean() / 10, *shares)


def measure_speed(data_directory: Path) -> None:
    workload, rng = Workload(data_directory, 100_000, 384), np.random.default_rng(0)
    with (
        tempfile.TemporaryDirectory() as directory,
        ImageIndex(SERVER or f"{directory}/feed.db", workload.get_collection_name(), token=TOKEN) as index,
    ):
        if not len(index):
            index.ingest(workload.records)
        stored, queries = workload.vectors
        neighbour_ids = np.argsort(-queries[:40] @ stored.T)[:, :300].astype(str)
        searches = {
            "plain": lambda row: index.search(embedding=queries[row]),
            "5 similar liked, 5 disliked": lambda row: index.search(
                positive=neighbour_ids[row, :50:10], negative=neighbour_ids[row, -5:]
            ),
            "5 random liked": lambda _: index.search(positive=rng.integers(len(stored), size=5)),
            "group_by": lambda row: index.search(embedding=queries[row], group_by="user"),
            "collapse_copies": lambda row: index.search(embedding=queries[row], collapse_copies=True),
            "boost": lambda row: index.search(embedding=queries[row], boost={"likes": 0.3, "taken": 0.1}),
        }
        rounds = [[measure_seconds(lambda: search(row)) for search in searches.values()] for row in range(40)]  # noqa: B023
        seconds = np.median(rounds, axis=0)
        for name, value in zip(searches, seconds, strict=True):
            print_row(name, f"{1000 * value:.1f} ms", f"{value / seconds[0]:.1f}×")
        selection = {"id": [str(row) for row in range(0, len(stored), len(stored) // RENAMED_ROWS)]}
        for name, edit in {
            "update_many, adding a tag": lambda: index.update_many(where=selection, add_tags="old name"),
            "rename_tag": lambda: index.rename_tag("old name", "new name"),
            "update_many, removing it": lambda: index.update_many(with_tags="new name", remove_tags="new name"),
        }.items():
            counts: list[int] = []
            print_row(name, f"{measure_seconds(lambda: counts.append(edit())):.1f} s", counts)  # noqa: B023


def iter_edited_copies(image: Image.Image, rng: np.random.Generator) -> Iterator[tuple[str, Image.Image]]:
    yield "turned", image.rotate(int(rng.choice([90, 180, 270])), expand=True)
    width, height = image.size
    colour = [(0, 0, 0), (255, 255, 255), (240, 242, 245), (24, 25, 26)][rng.integers(4)]
    bars = Image.new("RGB", (round(width * rng.uniform(1, 1.6)), round(height * rng.uniform(1.15, 2))), colour)
    bars.paste(image, ((bars.width - width) // 2, (bars.height - height) // 2))
    yield "with bars", bars
    screen = Image.new("RGB", (540, 1170), colour)
    photo = image.resize((size := int(rng.choice([540, 500])), round(size * height / width)))
    screen.paste(photo, ((540 - size) // 2, top := int(rng.integers(150, 250))))
    draw, ink = ImageDraw.Draw(screen), tuple(255 - value for value in colour)
    draw.rectangle((0, 0, 540, 70), fill=(40, 90, 200))
    draw.ellipse((15, top - 60, 60, top - 15), fill=(200, 120, 60))
    for y in (20, top - 50, top + photo.height + 20, top + photo.height + 55):
        draw.text((70, y), f"{rng.integers(9999)} likes, and a line of text", fill=ink, font_size=22)
    yield "screenshot", screen


def measure_copies(data_directory: Path) -> None:
    """Query `copies` with edited versions of stored photos, and of photos that aren't stored."""
    rng, source = np.random.default_rng(0), data_directory / "nuswide-photos"
    paths = [source / file for file in rng.permutation(pq.read_table(source / "records.parquet")["file"])]
    with tempfile.TemporaryDirectory() as directory, ImageIndex(f"{directory}/feed.db") as index:
        index.ingest([{"id": path.name, "file": str(path)} for path in paths[:STORED_PHOTOS]])
        results: dict[str, list[bool]] = {}
        for path in paths[STORED_PHOTOS - TESTED_PHOTOS : STORED_PHOTOS + TESTED_PHOTOS]:
            for edit, image in iter_edited_copies(Image.open(path).convert("RGB"), rng):
                image.save(buffer := io.BytesIO(), "JPEG", quality=int(rng.integers(60, 95)))
                ids = [hit.id for hit in index.copies(image=buffer.getvalue())]
                if path in paths[:STORED_PHOTOS]:
                    results.setdefault(f"Recognized: {edit}", []).append(path.name in ids)
                else:
                    results.setdefault("Other photos flagged", []).append(bool(ids))
        for name, outcomes in results.items():
            print_row(name, f"{sum(outcomes)} of {len(outcomes)}")


if __name__ == "__main__":
    run_steps(__doc__, {"examples": measure_examples, "speed": measure_speed, "copies": measure_copies})
