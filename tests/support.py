"""Seeded records and independent oracles that the tests share."""

import gzip
import json
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from milvus_phh import read_records
from milvus_phh.errors import NotFoundError
from milvus_phh.records.checks import validate_part

SERVER = os.environ.get("PHH_TEST_URI")
TOKEN = os.environ.get("PHH_TEST_TOKEN")


def make_records(count, *, view="embedding", width=24, topics=5, seed=0, start=0):
    """Return `count` synthetic records. Vectors and tags both correlate with the topic, which `labels` holds."""
    centres = np.random.default_rng(width).standard_normal((topics, width))
    rng, records = np.random.default_rng(seed), []
    for number in range(start, start + count):
        topic = number % topics
        tags = [f"t{topic}-{tag_index}" for tag_index in rng.choice(6, 2, replace=False)] + [f"any{rng.integers(8)}"]
        record = {"id": f"r{number}", "tags": tags, "labels": [f"topic{topic}"], "year": 2000 + number % 20}
        if view == "embedding":
            record[view] = (centres[topic] + 0.7 * rng.standard_normal(width)).astype(np.float32).tolist()
        elif view == "bow":
            record[view] = rng.poisson(np.exp(centres[topic])).tolist()
        records.append(record)
    return records


def compute_hamming_distances(code, codes):
    return np.unpackbits(codes ^ code, axis=1).sum(axis=1).astype(int)


def search_brute_force(encoder, records, query, k):
    """Return the (id, Hamming distance) pairs of the `k` nearest records, ordered by distance and then by id."""
    distances = compute_hamming_distances(encoder.encode([query])[0], encoder.encode(records)).tolist()
    return [
        (record_id, distance)
        for distance, record_id in sorted(zip(distances, (record["id"] for record in records), strict=True))[:k]
    ]


def get_id_distance_pairs(hits):
    return [(hit.id, hit.distance) for hit in hits]


def get_stored_records(index, ids):
    """Return the stored records among `ids`, by id, in their input format but without vectors."""
    stored_records = {}
    for record_id in ids:
        with suppress(NotFoundError):
            hit = index.get(record_id)
            stored_records[record_id] = {"id": record_id, "tags": hit.tags, **hit.metadata} | (
                {"title": hit.title} if hit.title else {}
            )
    return stored_records


def strip_vectors(records):
    """Return `records` by id without `embedding` and `labels`, for comparison with `get_stored_records`."""
    return {row["id"]: {key: row[key] for key in row.keys() - {"embedding", "labels"}} for row in records}


def assert_index_contains(index, records, query=None):
    """Assert that `index` contains exactly `records`, each with the code that its tags and vector encode to."""
    query = query or {"tags": ["t1-1", "any2"]}
    assert len(index) == len(records)
    assert get_id_distance_pairs(index.search(**query, k=2000, rerank=False)) == search_brute_force(
        index.encoder, records, query, 2000
    )


def unpack_format_1(path):
    """Write a database of version 0.2.0 to `path`, and return the expected contents of its collections."""
    directory = Path(__file__).parent / "released/0.2.0"
    Path(path).write_bytes(gzip.decompress((directory / "photos.db.gz").read_bytes()))
    return json.loads((directory / "expected.json").read_text(encoding="utf-8"))


def measure_topic_precision(codes, records, k=10):
    """Return the mean fraction of each record's `k` nearest other codes that have the same topic."""
    topics = np.array([record["labels"][0] for record in records])
    nearest_indices = [np.argsort(compute_hamming_distances(code, codes), kind="stable")[1 : k + 1] for code in codes]
    return np.mean([np.mean(topics[indices] == topic) for indices, topic in zip(nearest_indices, topics, strict=True)])


def save_edited_copy(source_path, output_path):
    """Save a copy that is cropped by 5% on each side and scaled to 70%, at JPEG quality 60. Return its path."""
    image = Image.open(source_path)
    image = ImageOps.crop(image, (image.width // 20, image.height // 20))
    image.resize((round(image.width * 0.7), round(image.height * 0.7))).save(output_path, quality=60)
    return output_path


def read_rows(source, **read_options):
    """Return the validated rows of `source` without row numbers and internal flags, and the row errors."""
    records = read_records(source, **read_options)
    batches = [validate_part(part, records.read_options, require_ids=True) for part in records.iter_parts()]
    rows = [
        row
        for batch in batches
        for row in batch.table.drop_columns(["row", "listed", "doubted", "clears_tags", "clears_title"]).to_pylist()
    ]
    return rows, [error for batch in batches for error in batch.errors]


def make_unit_vectors(count, dimension, seed=0):
    """Return unit vectors that resemble a model's embeddings: they have a nonzero mean and a decaying spectrum."""
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((count, dimension)) / np.sqrt(np.arange(2, dimension + 2)) + 2 * np.eye(dimension)[-1]
    rotated = values @ np.linalg.qr(np.random.default_rng(dimension).standard_normal((dimension, dimension)))[0]
    return (rotated / np.linalg.norm(rotated, axis=1, keepdims=True)).astype(np.float32)
