"""Rendering of an evaluation as one self-contained HTML page."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from milvus_phh.evaluation import descriptions
from milvus_phh.evaluation.protocol import Evaluation, Result, Split
from milvus_phh.files import write_atomically
from milvus_phh.operations.holdout import BY_TAGS
from milvus_phh.records import Batch
from milvus_phh.records.image_io import ImageError, create_thumbnail
from milvus_phh.search.recall import Comparison

EXAMPLES_PER_QUERY_TYPE, HITS_PER_EXAMPLE = 3, 8

type Series = dict[str, list[tuple[float, float]]]
"""The (x, y) points of each line of a plot, by legend label."""


def write_report(evaluation: Evaluation, output_directory: Path) -> Path:
    """Write report.html to `output_directory`, and return its path."""
    results = evaluation.results
    max_bits_results = [result for result in results if result.bits == max(result.bits for result in results)]
    return _write_page(
        "report.html",
        output_directory,
        evaluation=evaluation,
        outcome=descriptions.describe_outcome(evaluation),
        marks=[descriptions.get_result_mark(evaluation, result) for result in results],
        columns=descriptions.describe_columns(results[0].scores),
        max_bits_results=max_bits_results,
        plots=list(_render_plots(results, max_bits_results)),
        examples=[(result, _build_example_grids(result, evaluation.split)) for result in max_bits_results],
    )


def write_comparison_report(comparison: Comparison, output_directory: Path) -> Path:
    """Write the result of `ImageIndex.evaluate` as report.html to `output_directory`, and return its path."""
    series = defaultdict[str, list[tuple[float, float]]](list)
    for row in comparison.measurements:
        series[f"{row.index}, exact" if row.setting == "exact" else row.index].append((row.milliseconds, row.recall))
    _, plot_uri = _render_plot("Recall against latency", "milliseconds per search", "recall@10", series, {})
    description = descriptions.describe_comparison(comparison)
    return _write_page(
        "comparison.html", output_directory, comparison=comparison, description=description, plot_uri=plot_uri
    )


def _write_page(template_name: str, output_directory: Path, **values: Any) -> Path:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("milvus_phh", "evaluation"), autoescape=True)
    page = environment.get_template(template_name).render(**values)
    with write_atomically(output_directory / "report.html") as file:
        file.write(page.encode())
    return output_directory / "report.html"


def _render_plots(results: list[Result], max_bits_results: list[Result]) -> Iterator[tuple[str, str]]:
    """Yield the title and the data URI of each plot."""
    # tab20 alternates dark and light shades. The ten dark ones are used first.
    colours = {
        name: colormaps["tab20"]((2 * index + index // 10) % 20)
        for index, name in enumerate({result.name: 0 for result in results})
    }

    def group_by_label(points: list[tuple[str, float, float]]) -> Series:
        series = defaultdict(list)
        for label, x, y in points:
            series[label].append((x, y))
        return series

    for metric in dict.fromkeys([*results[0].query_results, "P@50", "mAP", "F1", "AUC"]):
        if metric in results[0].scores and len({result.bits for result in results}) > 1:
            scores_by_bits = group_by_label([(result.name, result.bits, result.scores[metric]) for result in results])
            yield _render_plot(f"{metric} by length", "bits", metric, scores_by_bits, colours)
    if len({result.visual_weight for result in results} - {None}) > 1:
        sweep_points = [
            (f"{result.bits} bits", result.visual_weight, result.overall_score)
            for result in results
            if result.visual_weight is not None
        ]
        yield _render_plot("Searches with phh-w by λ", "λ", "mean score", group_by_label(sweep_points), {})
    curves = {
        result.name: [
            (recall, precision) for precision, recall in zip(*result.precision_recall_curve, strict=True) if recall
        ]
        for result in max_bits_results
    }
    yield _render_plot(
        f"Euclidean neighbours at {max_bits_results[0].bits} bits", "recall", "precision", curves, colours
    )


def _render_plot(title: str, x_label: str, y_label: str, series: Series, colours: dict[str, Any]) -> tuple[str, str]:
    """Return `title`, and a line plot of `series` as an SVG data URI."""
    figure = Figure((5.6, 3.4), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel=x_label, ylabel=y_label)
    for label, points in series.items():
        xs, ys = zip(*sorted(points), strict=True) if points else ((), ())
        axes.plot(xs, ys, "-" if x_label == "recall" else "o-", label=label, color=colours.get(label), markersize=4)
    if x_label == "bits":
        ticks = sorted({point[0] for points in series.values() for point in points})
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", fontsize=8, frameon=False)
    figure.savefig(buffer := io.BytesIO(), format="svg")
    return title, _to_data_uri("image/svg+xml", buffer.getvalue())


def _build_example_grids(result: Result, split: Split) -> dict[str, list[list[dict[str, Any]]]]:
    """Return a grid of tiles for each query type. Each row is one of the first queries, followed by its top hits.

    A hit is marked as wrong only on the basis of labels, never of the tags that substitute for them.
    """
    holdout, grids = split.holdout, dict[str, list[list[dict[str, Any]]]]()
    for query_type, query_results in result.query_results.items():
        query_set = holdout.query_sets[query_type]
        for query_index, hit_indices in enumerate(query_results.hit_indices[:EXAMPLES_PER_QUERY_TYPE]):
            judged_indices = [
                index for index in hit_indices if split.query_indices_by_label and holdout.database_labels[index]
            ]
            wrong_indices = {
                index for index in judged_indices if not holdout.database_labels[index] & query_set.labels[query_index]
            }
            queries = query_set.queries.set_null("file", np.full(len(query_set.queries), query_type == BY_TAGS))
            hit_tiles = [
                _build_tile(split.database, index, "wrong" if index in wrong_indices else "")
                for index in hit_indices[:HITS_PER_EXAMPLE]
            ]
            grids.setdefault(query_type, []).append([_build_tile(queries, query_index, "query"), *hit_tiles])
    return grids


def _build_tile(batch: Batch, row_index: int, css_class: str) -> dict[str, Any]:
    record_id, path, tags = (batch[field][row_index].as_py() for field in ("id", "file", "tags"))
    return {
        "id": record_id,
        "tags": ", ".join(tags[:8]),
        "thumbnail_uri": path and _create_thumbnail_uri(path),
        "css_class": css_class,
    }


@cache
def _create_thumbnail_uri(path: str) -> str | None:
    """Return a thumbnail as a data URI, or None if the image can't be decoded."""
    try:
        return _to_data_uri("image/jpeg", create_thumbnail(path, 128))
    except ImageError:
        return None


def _to_data_uri(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
