"""The command that explains codes."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import milvus_phh
from milvus_phh.cli import output
from milvus_phh.cli.options import Json, open_existing_index, with_config
from milvus_phh.errors import InputError

if TYPE_CHECKING:
    from milvus_phh.config import Config
    from milvus_phh.search.explain import Explanation


@with_config
def explain_codes(
    config: Config,
    ids: Annotated[list[str] | None, typer.Argument(help="Two ids to compare.")] = None,
    encoder: Annotated[Path | None, typer.Option(help="An encoder file. [default: the collection's encoder]")] = None,
    records: Annotated[str | None, typer.Option(help="With --encoder: the records that contain the two ids.")] = None,
    top: Annotated[int, typer.Option(min=1, help="The number of features to list per bit.")] = 6,
    json: Json = False,
) -> None:
    """List the tags and features that contribute most to each bit, or show what two records share."""
    from milvus_phh.search.explain import compare_records, describe_bits

    if (ids and len(ids) != 2) or bool(records) != bool(ids and encoder):
        raise InputError(
            "Pass no ids to describe the bits, or two ids to compare records. "
            "The ids are read from the collection, or from --records if --encoder is set."
        )
    with milvus_phh.ImageIndex(config=config) if encoder else open_existing_index(config) as index:
        loaded_encoder = milvus_phh.Encoder.load(encoder) if encoder else None
        if ids:
            if loaded_encoder and records:
                explanation = compare_records(loaded_encoder, config.read(records), ids)
            else:
                explanation = index.explain(ids[1], id=ids[0])
            return output.show_json(explanation) if json else _show_comparison(explanation)
        descriptions = describe_bits(loaded_encoder, top) if loaded_encoder else index.describe_bits(top)
    if json:
        return output.show_json(descriptions)
    rows = (
        (bit.bit, bit.features, ", ".join(f"{feature.name} {feature.weight:+.1%}" for feature in bit.drivers))
        for bit in descriptions
    )
    return output.show_table(("bit", "features", "top features, with their relative contribution"), rows)


def _show_comparison(explanation: Explanation) -> None:
    rows = [
        ("shared tags", ", ".join(explanation.shared_tags) or "none"),
        ("related tags", ", ".join(explanation.related_tags) or "none"),
    ]
    rows += [] if explanation.likeness is None else [("visual similarity", f"{explanation.likeness:.2f}")]
    rows += [
        (feature, "contributes to agreeing bits " + ", ".join(map(str, bits)))
        for feature, bits in [*explanation.shared_bits.items()][:10]
    ]
    output.show_table(("agreeing bits", f"{explanation.bits - explanation.distance} of {explanation.bits}"), rows)
