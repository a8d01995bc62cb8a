import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from commands import run_command
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.metrics import f1_score, roc_auc_score
from support import make_records

from milvus_phh import ImageIndex
from milvus_phh.errors import InputError
from milvus_phh.evaluation import evaluate, ground_truth, metrics

# Search hits as (Hamming distance, is relevant) pairs.
HITS = st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=2, max_size=6)


def build_histograms(hits):
    distances, relevant_mask = map(np.array, zip(*hits, strict=True))
    return metrics.count_by_distance(distances, 3)[None], metrics.count_by_distance(distances[relevant_mask], 3)[None]


@given(HITS, st.integers(1, 7))
def test_precision_and_average_precision_equal_mean_over_tie_orders(hits, k):
    rankings = [
        [is_relevant for _, is_relevant in sorted(order, key=lambda hit: hit[0])]
        for order in itertools.permutations(hits)
    ]
    average_precisions = [
        sum(np.mean(ranking[: rank + 1]) for rank, is_relevant in enumerate(ranking) if is_relevant)
        / max(sum(ranking), 1)
        for ranking in rankings
    ]
    assert metrics.compute_precision_at(k, *build_histograms(hits))[0] == pytest.approx(
        np.mean([np.mean(ranking[:k]) for ranking in rankings])
    )
    assert metrics.compute_average_precision(*build_histograms(hits))[0] == pytest.approx(np.mean(average_precisions))


@given(HITS.filter(lambda hits: len({is_relevant for _, is_relevant in hits}) == 2))
def test_f1_and_auc_match_scikit_learn(hits):
    distances, relevant_mask = map(np.array, zip(*hits, strict=True))
    assert metrics.compute_auc(*build_histograms(hits)) == pytest.approx(roc_auc_score(relevant_mask, -distances))
    assert metrics.compute_best_f1(*build_histograms(hits)) == pytest.approx(
        max(f1_score(relevant_mask, distances <= radius) for radius in range(4))
    )


def test_find_euclidean_neighbours_selects_nearest_pairs():
    queries, database = np.split(np.random.default_rng(0).standard_normal((240, 5)), [40])
    distances = cdist(queries, database)
    neighbour_mask = ground_truth.find_euclidean_neighbours({"embedding": queries}, {"embedding": database})
    assert (neighbour_mask == (distances <= np.quantile(distances, 0.015))).all()


def test_evaluate_without_labels_scores_tags_and_neighbours(records):
    evaluation = evaluate([row | {"labels": None} for row in records], ["itq", "lsh"], [8, 1000])
    assert [(result.hasher, result.bits) for result in evaluation.results] == [("itq", 8), ("lsh", 8), ("lsh", 1000)]
    assert "itq with 1000 bits" in evaluation.skip_messages[0]
    scores = evaluation.results[2].scores
    assert list(scores)[:8] == [
        "by tags",
        "by photo",
        "F1",
        "AUC",
        "recall@10",
        "exact_recall@10",
        "bytes",
        "float_bytes",
    ]
    assert scores["recall@10"] > 0.8
    assert (scores["exact_recall@10"], scores["float_bytes"]) == (1, 4 * 24)
    assert evaluation.results[1].scores["AUC"] < evaluation.results[2].scores["AUC"]


@pytest.mark.slow
def test_evaluate_command_sweeps_lambdas_and_writes_report(image_directory):
    rows = make_records(100, view="bow")
    rows = [row | {"file": str(image_directory / "001.jpg"), "tags": ["<script>", *row["tags"]]} for row in rows]
    Path("a.json").write_text(json.dumps(rows))
    command_result = run_command(
        "evaluate",
        "a.json",
        "--hashers",
        "phh-w,lsh",
        "--bits",
        "2,8",
        "--lambdas",
        "0.1,0.5",
        "--json",
        "--report",
        "out",
    )
    results = json.loads(command_result.stdout)
    assert [(result["hasher"], result["lambda"]) for result in results if result["bits"] == 8] == [
        ("phh-w", 0.1),
        ("phh-w", 0.5),
        ("lsh", None),
    ]
    assert {"P@50", "P@100", "P@150", "mAP", "per_class"} <= results[0].keys()
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert all(fragment in page for fragment in ("data:image/jpeg", "by λ", 'class="wrong"', "&lt;script&gt;"))
    assert not any(fragment in page for fragment in ("<script", 'src="http', "href="))


@pytest.mark.slow
def test_evaluate_command_selects_best_hasher_by_search_scores(records):
    Path("a.json").write_text(json.dumps([row | {"labels": None} for row in records]))
    command_result = run_command("evaluate", "a.json", "--hashers", "lsh,phh", "--json", "--report", "out")
    lsh, phh = json.loads(command_result.stdout)
    assert (phh["bits"], phh["best"], lsh["best"]) == (256, True, False)
    assert phh["by tags"] > lsh["by tags"]
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert all(
        "milvus-phh swap --hasher phh --bits 256" in text and "no labels" in text
        for text in (page, command_result.stderr)
    )
    assert "Wrong" not in page


@pytest.mark.parametrize(
    "format_label",
    [
        lambda topic: {"label": topic},
        lambda topic: {"Label": f"topic{topic}"},
        lambda topic: {"labels": [int(index == topic) for index in range(5)]},
        lambda topic: {"labels": str(np.eye(5)[topic])},
    ],
)
def test_evaluate_scores_all_label_formats_equally(format_label):
    def measure_precision(rows):
        return evaluate(rows, ["lsh"], [4]).results[0].scores["P@50"]

    rows = make_records(100)
    expected = measure_precision(rows)
    assert expected < 0.5
    assert (
        measure_precision([row | {"labels": None} | format_label(index % 5) for index, row in enumerate(rows)])
        == expected
    )


def test_evaluate_searches_unlabelled_rows_without_judging_them(records):
    evaluation = evaluate([row | {"labels": row["labels"] * (index % 2)} for index, row in enumerate(records)], ["phh"])
    assert (len(evaluation.split.queries), len(evaluation.split.database)) == (30, 270)
    assert "150 rows have no label" in evaluation.split.notes[1]
    assert all(evaluation.results[0].scores[query_type] > 0.9 for query_type in ("by photo", "by both"))


def test_recall_is_independent_of_vector_norm():
    rows = [row | {"embedding": 50 * np.array(row["embedding"]) + 200, "tags": []} for row in make_records(3000)]
    with ImageIndex("a.db") as index:
        index.ingest(rows, hasher="itq", bits=24)
        assert index.evaluate(50).exact > 0.95


@pytest.mark.slow
def test_swap_warns_and_requires_confirmation_on_regression(caplog):
    with ImageIndex("a.db") as index:
        index.ingest(make_records(1500, topics=20))
        original_fingerprint = index.encoder.fingerprint
        with pytest.raises(InputError, match="Nothing was switched"):
            index.swap(visual="none", confirm=lambda: False)
        assert ("relevant by photo" in caplog.text, index.encoder.fingerprint) == (True, original_fingerprint)
        assert index.swap(bits=512, confirm=lambda: False).switched
