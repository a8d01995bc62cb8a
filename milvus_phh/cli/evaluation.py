"""The command that measures a collection's searches, or compares hashers."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from milvus_phh.cli import output
from milvus_phh.cli.options import FromToken, FromUri, Json, open_existing_index, read_source_collection, with_config
from milvus_phh.errors import InputError, require_extra

if TYPE_CHECKING:
    from milvus_phh.config import Config
    from milvus_phh.evaluation import Evaluation
    from milvus_phh.pipeline import RowErrorLog
    from milvus_phh.records import Records

DEFAULT_BITS, MAX_SAMPLED_RECORDS = 256, 20_000


@with_config
def run_evaluation(
    config: Config,
    records: Annotated[
        str | None, typer.Argument(help="Records to compare hashers on. [default: the stored ones]")
    ] = None,
    hashers: Annotated[
        str | None, typer.Option(help='Hashers, or "all". [default: the configured one, itq and lsh]')
    ] = None,
    bits: Annotated[
        str | None, typer.Option(help="Code lengths, as in 16,32. [default: as configured, or 256]")
    ] = None,
    lambdas: Annotated[str, typer.Option(help="Values of λ for phh-w, as in 0.1,0.5.")] = "",
    queries: Annotated[str | None, typer.Option(help="Your own query vectors, as .npy or a table.")] = None,
    from_collection: Annotated[str | None, typer.Option(help="The float collection to compare with.")] = None,
    from_uri: FromUri = None,
    from_token: FromToken = None,
    report: Annotated[Path | None, typer.Option(help="The output directory for report.html.")] = None,
    json: Json = False,
) -> None:
    """Measure the collection's recall, latency and size. With RECORDS, --hashers or --bits, compare hashers."""
    from milvus_phh.pipeline import RowErrorLog

    if report:
        require_extra("report", "matplotlib", "jinja2")
    if from_uri and not from_collection:
        raise InputError("--from-uri applies only to --from-collection.")
    if not (records or hashers or bits or lambdas):
        source = read_source_collection(config, from_collection, from_uri, from_token) if from_collection else None
        return _measure_collection(config, queries, source, report, as_json=json)
    if queries or from_collection:
        raise InputError(
            "--queries and --from-collection don't go with RECORDS, --hashers or --bits, which compare hashers."
        )
    error_log = RowErrorLog(config.run.strict)
    _show_evaluation(_compare_hashers(config, records, hashers, bits, lambdas, error_log), report, as_json=json)
    return output.exit_on_row_errors(error_log.rejects)


def _measure_collection(
    config: Config, queries: str | None, source: Records | None, report: Path | None, *, as_json: bool
) -> None:
    from milvus_phh.evaluation.descriptions import describe_comparison
    from milvus_phh.operations.comparison import OWN_INDEX_NAME

    with open_existing_index(config) as index:
        comparison, info = index.evaluate(*[queries] if queries else [], source=source), index.info()
    rows = [
        (
            row.setting if row.index == OWN_INDEX_NAME else f"{row.index} {row.setting}",
            row.recall,
            row.row_bytes,
            row.milliseconds,
        )
        for row in comparison.measurements
    ]
    all_rows = rows if source else [*rows[:2], ("floats", 1.0, info.float_bytes, None), *rows[2:]]
    if as_json:
        output.show_json(
            [dict(zip(("order", "recall@10", "bytes", "milliseconds"), row, strict=True)) for row in all_rows]
        )
    else:
        output.show_table(
            ("order", "recall@10", "bytes per row", "ms per search"),
            ((order, f"{recall:.3f}", size, f"{time:.1f}" if time else "") for order, recall, size, time in all_rows),
        )
    if info.known_tags:
        output.print_message(
            "The default order differs from the float order by design: tags favour photos of the same category."
        )
    output.print_message(describe_comparison(comparison))
    if report:
        from milvus_phh.evaluation.report import write_comparison_report

        output.print_message(f"Report: {write_comparison_report(comparison, report)}")


def _compare_hashers(
    config: Config, records: str | None, hashers: str | None, bits: str | None, lambdas: str, error_log: RowErrorLog
) -> Evaluation:
    from milvus_phh import evaluation
    from milvus_phh.encoding.training_config import TrainingConfig
    from milvus_phh.hashers import list_hasher_names
    from milvus_phh.records import read_records

    training_config = config.get_training_config()
    hasher_names = (
        list_hasher_names()
        if hashers == "all"
        else _parse_list(hashers or f"{training_config.hasher or 'phh'},itq,lsh", str.lower)
    )
    if (training_config.hasher or "phh") not in hasher_names:
        # Discard the configured hasher's options, which are specific to it.
        training_config = TrainingConfig.from_settings(hasher=hasher_names[0] if hasher_names else None).merge_with(
            training_config
        )
    settings = {name: value for name, value in training_config.to_dict().items() if name != "hasher"}
    code_lengths = [settings.pop("bits", DEFAULT_BITS)]
    if records:
        source = config.read(records)
    else:
        with open_existing_index(config) as index:
            source, encoder = read_records(index.sample(MAX_SAMPLED_RECORDS)), index.encoder
        code_lengths = sorted({*code_lengths, encoder.bits})
        settings |= {"visual": encoder.featurizer.visual_view or "none", "image_size": None}
    return evaluation.evaluate(
        source,
        hasher_names,
        _parse_list(bits, int) if bits else code_lengths,
        _parse_list(lambdas, float),
        report=error_log,
        embedder=config.create_embedder_client(),
        **settings,
    )


def _show_evaluation(evaluation: Evaluation, report: Path | None, *, as_json: bool) -> None:
    from milvus_phh.evaluation.descriptions import describe_columns, describe_outcome, get_result_mark

    results = evaluation.results
    if as_json:
        output.show_json(
            [
                result.summary()
                | {"best": result is evaluation.best, "tie": get_result_mark(evaluation, result) == "tie"}
                for result in results
            ]
        )
    else:
        rows = (
            (
                result.name,
                result.bits,
                *(score if isinstance(score, int) else f"{score:.3f}" for score in result.scores.values()),
                f"{result.overall_score:.3f}",
                get_result_mark(evaluation, result),
            )
            for result in results
        )
        output.show_table(("hasher", "bits", *results[0].scores, "mean", "result"), rows)
        for column, description in describe_columns(results[0].scores).items():
            output.print_message(f"{column}: {description}")
    output.print_message(" ".join(evaluation.split.notes))
    output.print_message(f"{describe_outcome(evaluation)} To use {evaluation.best.name}: {evaluation.swap_command}")
    if report:
        from milvus_phh.evaluation.report import write_report

        output.print_message(f"Report: {write_report(evaluation, report)}")


def _parse_list[T](text: str, convert: Callable[[str], T]) -> list[T]:
    """Split `text` on commas and whitespace, convert each item, and remove duplicates."""
    try:
        return list(dict.fromkeys(convert(item) for item in text.replace(",", " ").split()))
    except ValueError:
        raise InputError(f"Expected comma-separated numbers, got {text!r}.") from None
