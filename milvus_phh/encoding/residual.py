"""The rescorer for compact codes: a trellis code of what a record's bits leave out of its vector.

A linear decoder reconstructs the vector from the bits. The residual is quantized along the principal axes, with the
most bits where errors would change a cosine most. The sum of both is scaled to a length of 1.
"""

from collections.abc import Mapping

import numpy as np

from milvus_phh.encoding.distribution import VectorDistribution
from milvus_phh.encoding.rescorer import Rescorer
from milvus_phh.encoding.trellis import MAX_DEPTH, Trellis, allocate_bits, compute_normal_levels
from milvus_phh.matrices import Array, compute_norms, get_nonzero_mask, invert_positive, l2_normalize, unpack_signs

SCALES = np.dtype([("reconstruction", "<f2"), ("residual", "<f2")])
"""The two factors that precede the trellis code."""
MIN_BYTES = 32
CHUNK_ROWS = 2048


def get_byte_budget(dimension: int, spent_bytes: int) -> int:
    """Return what `spent_bytes` leave of 160 bytes for 384 values, or of 192 for 768."""
    return max(min(128 + dimension // 12, 256) - spent_bytes, MIN_BYTES)


class ResidualQuantizer(Rescorer):
    """It projects onto `arrays["axes"]`, which are in order of importance. The other arrays follow that order."""

    reads_code = True
    distribution: VectorDistribution

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        super().__init__(arrays)
        identity, threshold = np.eye(len(arrays["centre"]), dtype=np.float32), float(arrays["least_usual"][0])
        self.distribution = VectorDistribution(
            arrays["centre"], identity, arrays["variances"], arrays["decoder"], threshold
        )
        self._trellis = Trellis(arrays["depths"], arrays["importance"], arrays["levels"])

    @classmethod
    def fit(cls, vectors: Array, codes: Array, distribution: VectorDistribution, byte_count: int) -> ResidualQuantizer:
        """Fit to unit `vectors`, their `codes` and their `distribution`, using at most `byte_count` per record."""
        axes, variances, decoder = distribution.axes, distribution.variances, distribution.decoder
        center, bits = distribution.mean @ axes, unpack_signs(codes)
        intercept = center - bits.mean(axis=0) @ decoder
        residuals = l2_normalize(vectors @ axes - intercept - bits @ decoder)
        deviations = np.sqrt(np.mean(residuals**2, axis=0)) + np.float32(1e-9)

        # An error along an axis matters as much as queries vary along it. The floor serves queries unlike the records.
        importance = deviations**2 * (variances + 0.3 * variances.mean())
        order = np.argsort(-importance, kind="stable")
        depths = allocate_bits(importance[order], min(8 * (byte_count - SCALES.itemsize), MAX_DEPTH * len(order)))
        arrays = {
            "axes": axes[:, order],
            "mean": intercept[order],
            "centre": center[order],
            "variances": variances[order],
            "decoder": decoder[:, order],
            "deviations": deviations[order][depths > 0],
            "importance": (importance / importance.max())[order][depths > 0],
            "levels": compute_normal_levels(),
            "least_usual": [distribution.min_mean_cosine],
        }
        return cls(
            {name: np.asarray(array, np.float32) for name, array in arrays.items()} | {"depths": depths[depths > 0]}
        )

    @property
    def byte_count(self) -> int:
        return SCALES.itemsize + self._trellis.byte_count

    def project(self, vectors: Array) -> Array:
        return np.asarray(vectors @ self.arrays["axes"])

    def encode(self, vectors: Array, codes: Array) -> Array:
        chunks = (slice(start, start + CHUNK_ROWS) for start in range(0, max(len(vectors), 1), CHUNK_ROWS))
        return np.vstack([self._encode_chunk(vectors[chunk], codes[chunk]) for chunk in chunks])

    def decode(self, codes: Array, rerank_data: Array) -> Array:
        scales, residuals = self._unpack(rerank_data)
        vectors = (self.arrays["mean"] + unpack_signs(codes) @ self.arrays["decoder"]) * scales["reconstruction"][
            :, None
        ]
        vectors[:, : residuals.shape[1]] += residuals * self.arrays["deviations"] * scales["residual"][:, None]
        return np.asarray(vectors)

    def estimate_cosines(self, projected_query: Array, codes: Array, rerank_data: Array) -> Array:
        scales, residuals = self._unpack(rerank_data)
        arrays = self.arrays
        from_code = np.einsum("ij,j->i", unpack_signs(codes), arrays["decoder"] @ projected_query)
        from_code += arrays["mean"] @ projected_query
        from_residual = np.einsum("ij,j->i", residuals, arrays["deviations"] * projected_query[: residuals.shape[1]])
        return np.asarray(scales["reconstruction"] * from_code + scales["residual"] * from_residual)

    def _encode_chunk(self, vectors: Array, codes: Array) -> Array:
        """Intermediate matrices are (axes, rows), as the trellis reads them."""
        deviations = self.arrays["deviations"][:, None]
        axis_count = len(deviations)
        estimates = self.arrays["decoder"].T @ unpack_signs(codes).T + self.arrays["mean"][:, None]
        residuals = (self.arrays["axes"][:, :axis_count].T @ vectors.T - estimates[:axis_count]) / deviations
        gains = compute_norms(residuals.T) / axis_count**0.5
        data, quantized = self._trellis.encode(residuals * invert_positive(gains))
        estimates[:axis_count] += quantized * deviations * gains
        scales = np.zeros(len(vectors), SCALES)
        scales["reconstruction"] = inverse_norms = invert_positive(compute_norms(estimates.T)) * get_nonzero_mask(
            vectors
        )
        scales["residual"] = inverse_norms * gains
        return np.hstack([scales.view(np.uint8).reshape(-1, SCALES.itemsize), data])

    def _unpack(self, rerank_data: Array) -> tuple[Array, Array]:
        scales = rerank_data[:, : SCALES.itemsize].copy().view(SCALES)[:, 0]
        return scales, self._trellis.decode(rerank_data[:, SCALES.itemsize :])
