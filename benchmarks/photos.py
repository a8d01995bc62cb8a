"""Benchmark vision models on real images: python benchmarks/photos.py DATA [STEP ...]. Needs the vision extra."""

import csv
import io
import tempfile
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import measure_seconds, print_row, run_steps
from PIL import Image, ImageOps
from quality import Split, compute_precision_at_50

from milvus_phh import ImageIndex, train
from milvus_phh.contact_sheet import write_sheet
from milvus_phh.features.vision import DEFAULT_MODEL, FAST_MODEL, VisionModel
from milvus_phh.threads import CORE_COUNT

XMP_TEMPLATE = """<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/"><dc:subject><rdf:Bag>{}</rdf:Bag></dc:subject>
</rdf:Description></rdf:RDF></x:xmpmeta>"""


def read_dataset(data_directory: Path, dataset: str) -> tuple[pa.Table, list[str]]:
    """Return the records of `dataset` without their BoW vectors, and the path of each record's image."""
    table = pq.read_table(data_directory / dataset / "records.parquet").drop_columns("bow")
    return table, [str(data_directory / dataset / file) for file in table["file"].to_pylist()]


class BaselineModel:
    """A transformers inference loop in float32, with the model's default processor."""

    def __init__(self, model_name: str = FAST_MODEL) -> None:
        import transformers

        self.model_name, self.model = model_name, transformers.AutoModel.from_pretrained(model_name)
        self.processor = transformers.AutoImageProcessor.from_pretrained(model_name)

    def embed_texts(self, texts: list[str]) -> np.ndarray:
        import torch
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model_name)
        with torch.inference_mode():
            tokens = tokenizer(texts, padding="max_length", max_length=64, return_tensors="pt")
            return self.model.get_text_features(**tokens).pooler_output.numpy()

    def embed_images(self, paths: list[str], batch_size: int = 8) -> np.ndarray:
        import torch

        torch.set_num_threads(CORE_COUNT)
        batches = (
            [Image.open(path).convert("RGB") for path in paths[start : start + batch_size]]
            for start in range(0, len(paths), batch_size)
        )
        forward = getattr(self.model, "get_image_features", self.model)
        with torch.inference_mode():
            return np.vstack([forward(**self.processor(batch, return_tensors="pt")).pooler_output for batch in batches])


def compare_embedding_speed(data_directory: Path) -> None:
    paths, baseline, model = (
        read_dataset(data_directory, "corel5k")[1],
        BaselineModel(),
        VisionModel.from_name(FAST_MODEL),
    )
    print_row("Photos a second, ours", 640 / measure_seconds(lambda: list(model.extract(paths[:640]))))
    for batch_size in (1, 8, 32):
        print_row(
            f"Plain, {batch_size} at a time",
            96 / measure_seconds(lambda batch_size=batch_size: baseline.embed_images(paths[:96], batch_size)),
        )


def compare_embedding_quality(data_directory: Path) -> None:
    """Compare the default hasher's P@50 on milvus-phh's embeddings and on the baseline's, averaged over 3 splits."""
    for dataset in ("corel5k", "nuswide-photos"):
        table, paths = read_dataset(data_directory, dataset)
        print_embedding_precision(
            dataset,
            table,
            [extraction.vector for extraction in VisionModel.from_name(FAST_MODEL).extract(paths)],
            list(BaselineModel().embed_images(paths)),
        )


def print_embedding_precision(dataset: str, table: pa.Table, phh_vectors: list, baseline_vectors: list) -> None:
    scores: dict[tuple[str, str], list[float]] = {}
    for method, vectors in (("ours", phh_vectors), ("plain", baseline_vectors)):
        for split in (Split(table.append_column("embedding", pa.array(vectors)), seed) for seed in range(3)):
            encoder = train(split.database)
            for query_type, queries, relevant_mask in split.iterate_query_sets():
                score = compute_precision_at_50(encoder.encode(queries), encoder.encode(split.database), relevant_mask)
                scores.setdefault((query_type, method), []).append(score)
    for (query_type, method), values in sorted(scores.items()):
        print_row(dataset, query_type, method, float(np.mean(values)))


def make_rescaled_jpeg(path: str, seed: int) -> bytes:
    """Return the image scaled to a random 40% to 100%, and encoded at a random JPEG quality of 40 to 90."""
    rng, image, buffer = np.random.default_rng(seed), Image.open(path), io.BytesIO()
    ImageOps.scale(image, rng.uniform(0.4, 1)).save(buffer, "JPEG", quality=int(rng.integers(40, 91)))
    return buffer.getvalue()


def evaluate_copy_detection(data_directory: Path) -> None:
    """Evaluate `search_many`, `copies` and `duplicates` on edited copies of corel5k images.

    The copies are cropped by 5% per side, scaled to 70% and saved at JPEG quality 60. They have no tags.
    `copies` is queried with uncropped, rescaled images instead.
    """
    table, paths = read_dataset(data_directory, "corel5k")
    ids, sample_rows = table["id"].to_pylist(), np.random.default_rng(1).permutation(len(paths))[:1000]
    with tempfile.TemporaryDirectory() as directory, ImageIndex(f"{directory}/copies.db") as index:
        index.ingest(data_directory / "corel5k/records.parquet", visual=DEFAULT_MODEL)
        copies = [{"id": f"copy of {ids[row]}", "file": f"{directory}/{row}.jpg"} for row in sample_rows]
        for row, copy in zip(sample_rows, copies, strict=True):
            image = Image.open(paths[row])
            image = ImageOps.crop(image, (round(image.width * 0.05), round(image.height * 0.05)))
            image.resize((round(image.width * 0.7), round(image.height * 0.7))).save(copy["file"], quality=60)
        print_row(
            "Original first",
            float(np.mean([query_id == f"copy of {hits[0].id}" for query_id, hits in index.search_many(copies)])),
        )

        rescaled_images = [make_rescaled_jpeg(paths[row], seed) for seed, row in enumerate(sample_rows[:300])]
        detected_mask = [
            ids[row] in [hit.id for hit in index.copies(image=image)]
            for row, image in zip(sample_rows, rescaled_images, strict=False)
        ]
        print_row("Scaled copies that `copies` knows", float(np.mean(detected_mask)))
        print_row(
            "Other photos that it flags", float(np.mean([bool(index.copies(id=ids[row])) for row in sample_rows]))
        )

        index.ingest(copies[:200])
        groups: list[list[str]] = []
        seconds = measure_seconds(lambda: groups.extend(index.duplicates()))
        detected_count = sum(f"copy of {record_id}" in group for group in groups for record_id in group)
        other_groups = [
            group for group in groups if len({record_id.removeprefix("copy of ") for record_id in group}) > 1
        ]
        print_row(
            f"Duplicates, in {seconds:.0f} s",
            f"{detected_count} of 200 copies",
            f"{len(other_groups)} other groups, drawn in other-pairs.png",
        )
        write_sheet(
            [("", [(index.get(record_id).file, record_id) for record_id in group]) for group in other_groups],
            "other-pairs.png",
        )


def compare_input_formats(data_directory: Path) -> None:
    """Count the nuswide-photos rows that get the same code from Parquet, a spreadsheet's CSV and XMP keywords.

    Each format trains a separate encoder.
    """
    table, paths = read_dataset(data_directory, "nuswide-photos")
    rows = list(zip(table["id"].to_pylist(), paths, table["tags"].to_pylist(), strict=True))
    with tempfile.TemporaryDirectory() as directory:
        with Path(directory, "sheet.csv").open("w", encoding="utf-8-sig", newline="") as file:
            lines = [
                ["Our photos"],
                [],
                ["ID", " File", "Tags"],
                *([record_id, path, ", ".join(tags)] for record_id, path, tags in rows),
            ]
            csv.writer(file, delimiter=";").writerows(lines)
        for record_id, path, tags in rows:
            packet = XMP_TEMPLATE.format("".join(f"<rdf:li>{escape(tag)}</rdf:li>" for tag in tags))
            segment, jpeg = b"http://ns.adobe.com/xap/1.0/\0" + packet.encode(), Path(path).read_bytes()
            marker = b"\xff\xe1" + (len(segment) + 2).to_bytes(2, "big")
            Path(directory, f"{record_id}.jpg").write_bytes(jpeg[:2] + marker + segment + jpeg[2:])
        sources = data_directory / "nuswide-photos/records.parquet", Path(directory, "sheet.csv"), directory
        parquet_codes, csv_codes, xmp_codes = (train(source, visual="sift").encode(source) for source in sources)
    file_order = np.argsort([f"{record_id}.jpg" for record_id, _, _ in rows])
    print_row(
        "Rows with the same code",
        (parquet_codes == csv_codes).all(axis=1).sum(),
        (parquet_codes[file_order] == xmp_codes).all(axis=1).sum(),
        f"of {len(rows)}",
    )


if __name__ == "__main__":
    run_steps(
        __doc__,
        {
            "speed": compare_embedding_speed,
            "copies": evaluate_copy_detection,
            "forms": compare_input_formats,
            "embeddings": compare_embedding_quality,
        },
    )
