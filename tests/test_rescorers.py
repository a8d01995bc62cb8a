import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.preprocessing import normalize
from support import make_records, make_unit_vectors

from milvus_phh import Encoder, train
from milvus_phh.encoding import encoder_file
from milvus_phh.encoding.trellis import Trellis, compute_normal_levels
from milvus_phh.errors import InputError
from milvus_phh.store import base85

LLOYD_MAX_ERRORS = {1: 0.3634, 2: 0.1175, 3: 0.03454, 4: 0.009497}  # the optimal scalar quantizer, Max (1960)


@settings(max_examples=30)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=30), st.integers(0, 9))
def test_trellis_decode_returns_quantized_values(bits, seed):
    trellis = Trellis(
        np.array(sorted(bits, reverse=True), np.uint8), np.ones(len(bits), np.float32), compute_normal_levels()
    )
    data, quantized = trellis.encode(3 * np.random.default_rng(seed).standard_normal((len(bits), 5), np.float32))
    assert data.shape == (5, -(-sum(bits) // 8))
    assert (trellis.decode(data) == quantized.T).all()


@pytest.mark.parametrize("bits", LLOYD_MAX_ERRORS)
def test_trellis_error_is_between_shannon_bound_and_lloyd_max(bits):
    values = np.random.default_rng(0).standard_normal((200, 500), np.float32)
    _, quantized = Trellis(np.full(200, bits, np.uint8), np.ones(200, np.float32), compute_normal_levels()).encode(
        values
    )
    assert 4.0**-bits < np.mean((values - quantized) ** 2) < 0.9 * LLOYD_MAX_ERRORS[bits]


def train_on_vectors(vectors, **settings):
    return train([{"embedding": vector} for vector in vectors], **settings)


def encode_vectors(encoder, vectors):
    codes = encoder.compute_codes({"embedding": vectors})
    return codes, encoder.compute_rerank_data({"embedding": vectors}, codes)


@pytest.mark.parametrize(
    ("dimension", "bits", "byte_count", "max_error"),
    [(384, 256, 160, 0.12), (768, 256, 192, 0.12), (384, None, 516, 0.015), (768, None, 900, 0.015)],
)
def test_estimate_cosines_is_close_to_true_cosines(dimension, bits, byte_count, max_error):
    vectors = make_unit_vectors(1300, dimension)
    encoder = train_on_vectors(vectors[:1200], bits=bits)
    assert encoder.search_bytes == byte_count
    query = encoder.rescorer.project(vectors[0])
    estimates = encoder.rescorer.estimate_cosines(query, *encode_vectors(encoder, vectors[1200:]))
    cosines = vectors[1200:] @ vectors[0]
    assert np.std(estimates - cosines) < max_error * cosines.std()
    assert abs(np.mean(estimates - cosines)) < 0.02


@pytest.fixture(scope="module")
def long_code_encoder():
    return train_on_vectors(make_unit_vectors(3000, 32))


@settings(max_examples=50)
@given(arrays(np.float32, (4, 32), elements=st.integers(-1000, 1000)))
def test_scalar_quantizer_stores_any_vector_as_ascii(long_code_encoder, vectors):
    codes, rerank_data = encode_vectors(long_code_encoder, vectors)
    assert 1 <= rerank_data[:, -32:].min() <= rerank_data[:, -32:].max() <= 127
    np.testing.assert_allclose(long_code_encoder.rescorer.decode(codes, rerank_data), normalize(vectors), atol=0.02)


def test_scalar_quantizer_decodes_missing_vector_to_zeros(long_code_encoder):
    assert not long_code_encoder.rescorer.decode(
        *encode_vectors(long_code_encoder, np.zeros((1, 32), np.float32))
    ).any()


def test_fingerprint_excludes_rescorer(long_code_encoder):
    header, tensors = encoder_file.unpack_encoder(long_code_encoder.to_bytes(), "encoder")
    tensors["rescorer/scales"] = 2 * tensors["rescorer/scales"]
    with pytest.raises(InputError, match="damaged"):
        Encoder.from_bytes(encoder_file.pack_encoder(header, tensors), "encoder")
    header.rescorer.checksum = encoder_file.compute_rescorer_checksum("scalar", tensors)
    refitted = Encoder.from_bytes(encoder_file.pack_encoder(header, tensors), "encoder")
    assert refitted.field == long_code_encoder.field
    assert not refitted.has_same_encoding(long_code_encoder)


@pytest.mark.parametrize("row_count", [200, 1000])
def test_has_drifted_distinguishes_new_distribution_from_new_sample(long_code_encoder, row_count):
    sample, distribution = make_unit_vectors(row_count, 32, seed=1), long_code_encoder.distribution
    assert not distribution.has_drifted(sample)
    with_new_cluster = np.vstack([sample, normalize(sample[: row_count // 4] + 2 * np.eye(32)[0])])
    assert distribution.has_drifted(with_new_cluster)
    mean = sample.mean(axis=0)
    assert distribution.has_drifted(mean + (sample - mean)[:, ::-1])  # the same mean, and other principal axes


def test_tag_relevance_is_zero_for_tags_unrelated_to_vectors():
    records = make_records(600)
    shuffled_tags = [records[index]["tags"] for index in np.random.default_rng(0).permutation(600)]
    encoder = train(records)
    assert (encoder.header.tag_relevance, encoder.hasher.semantic_bits) == (1, 96)
    shuffled_records = [record | {"tags": tags} for record, tags in zip(records, shuffled_tags, strict=True)]
    encoder = train(shuffled_records)
    assert (encoder.header.tag_relevance, encoder.hasher.semantic_bits) == (0, 16)


@given(st.binary(min_size=1, max_size=40))
def test_base85_round_trips_any_bytes(data):
    (text,) = base85.encode(np.frombuffer(data, np.uint8)[None]).to_pylist()
    assert base85.decode([text], len(data)).tobytes() == data
