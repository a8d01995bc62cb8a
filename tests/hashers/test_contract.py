"""The contract that every hasher must meet."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from commands import run_command
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import make_records, measure_topic_precision

from milvus_phh import Encoder, hashers, train
from milvus_phh.errors import InputError
from milvus_phh.search.explain import describe_bits

HASHER_NAMES = [pytest.param(name, marks=[pytest.mark.slow] if name == "rbm" else []) for name in hashers.BUILT_IN]


def assert_hasher_contract(name, bits, records, min_precision, **options):
    encoder = train(records, name, bits, **options)
    codes = encoder.encode(records)
    assert (codes.dtype, codes.shape) == (np.uint8, (len(records), -(-bits // 8)))
    unpacked_bits = np.unpackbits(codes, axis=1)
    assert not unpacked_bits[:, bits:].any()
    assert (unpacked_bits[:, :bits].std(axis=0) > 0).mean() > 0.9
    assert measure_topic_precision(codes, records) > min_precision  # chance is 0.2

    encoder.save("encoder.safetensors")
    assert (Encoder.load("encoder.safetensors").encode(records) == codes).all()
    assert (encoder.encode(records[5:6]) == codes[5]).all()
    assert encoder.encode([{"tags": ["never seen"]}]).shape == (1, codes.shape[1])
    assert [bool(bit.drivers) for bit in describe_bits(encoder)] == [True] * bits
    return encoder


@pytest.mark.parametrize("name", HASHER_NAMES)
@pytest.mark.parametrize("view", ["bow", "embedding", None])
def test_hasher_meets_contract_for_each_view(name, view):
    records = make_records(200, view=view)
    encoder = assert_hasher_contract(name, 13, records, 0.3)
    assert train(records[::-1], name, 13).fingerprint == encoder.fingerprint


@pytest.mark.parametrize("name", HASHER_NAMES)
@pytest.mark.parametrize("bits", [2, 256])
def test_hasher_meets_contract_for_short_and_long_codes(name, bits):
    # SSH solves a semidefinite program for each axis, so it gets fewer features.
    records = make_records(400, view="bow", width=20 if name == "ssh" else 260)
    assert_hasher_contract(name, bits, records, 0.23)  # random codes score at most 0.216


def test_hasher_meets_contract_with_svm_extension():
    assert_hasher_contract("phh-w", 8, make_records(200, view="bow"), 0.5, out_of_sample="svm")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [("nope", {}, "Choose from phh"), ("phh", {"bits": 0}, "bits"), ("itq", {"sparsity": 0.5}, "no such setting")],
)
def test_create_hasher_rejects_invalid_settings(name, settings, message):
    with pytest.raises(InputError, match=message):
        hashers.create_hasher(name, **settings)


def test_entry_point_registers_external_hasher(tmp_path):
    documentation = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")
    Path("medians.py").write_text(documentation.split("```python\n")[1].split("```")[0])
    Path("medians-1.dist-info").mkdir()
    Path("medians-1.dist-info/METADATA").write_text("Name: medians\nVersion: 1\n")
    Path("medians-1.dist-info/entry_points.txt").write_text("[milvus_phh.hashers]\nmedians = medians:Medians\n")
    Path("a.csv").write_text("id,embedding\n1,1 5\n2,2 6\n3,3 4\n")
    run_command("train", "a.csv", "--hasher", "medians", "--bits", 2, "--out", "e", PYTHONPATH=str(tmp_path))
    run_command("encode", "a.csv", "--encoder", "e", "--out", "codes.parquet", PYTHONPATH=str(tmp_path))
    # The medians are 2 and 5. Only record 3 exceeds the first, and only record 2 the second.
    assert pq.read_table("codes.parquet")["code"].to_pylist() == [b"\x00", b"\x40", b"\x80"]
    with pytest.raises(InputError, match="install its package"):
        Encoder.load("e")


@parametrize_with_checks([hashers.PHH(bits=8), hashers.SSH(bits=8)])
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)
