"""The rescorer for long codes: one ASCII character per vector value, which needs no decoding.

A vector is stored as `mean_scale * mean + step * scales * levels`. The integer `levels` are from -63 to 63, `step`
spreads each vector over that whole range, and the two factors together give the result a length of 1.
"""

from collections.abc import Mapping

import numpy as np

from milvus_phh.encoding.distribution import VectorDistribution
from milvus_phh.encoding.rescorer import Rescorer
from milvus_phh.matrices import Array, compute_norms, get_nonzero_mask, invert_positive

MAX_LEVEL, ZERO_LEVEL = 63, 64
FACTOR_BYTES = 4
"""Two float16 values precede the levels: `mean_scale - 1`, which keeps more digits than `mean_scale`, and `step`."""


class ScalarQuantizer(Rescorer):
    distribution: VectorDistribution

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        super().__init__(arrays)
        self._mean, self._scales = arrays["mean"], arrays["scales"]
        axes, decoder = (arrays[name].astype(np.float32) for name in ("axes", "decoder"))
        threshold = float(arrays["min_mean_cosine"][0])
        self.distribution = VectorDistribution(self._mean, axes, arrays["variances"], decoder, threshold)

    @classmethod
    def fit(cls, vectors: Array, distribution: VectorDistribution) -> ScalarQuantizer:
        """Fit to (rows, dimension) unit `vectors`, whose statistics are `distribution`."""
        deviations = vectors.std(axis=0) + 1e-9
        # The square root is a compromise: a value that varies more needs a wider range, but its errors also cost more.
        scales = np.sqrt(deviations / deviations.mean() + 0.3)
        arrays = {
            "mean": distribution.mean,
            "scales": scales,
            "variances": distribution.variances,
            "min_mean_cosine": np.array([distribution.min_mean_cosine]),
        }
        matrices = {"axes": distribution.axes, "decoder": distribution.decoder}
        return cls(
            {name: array.astype(np.float32) for name, array in arrays.items()}
            | {name: array.astype(np.float16) for name, array in matrices.items()}
        )

    @property
    def byte_count(self) -> int:
        return FACTOR_BYTES + self.ascii_suffix_byte_count

    @property
    def ascii_suffix_byte_count(self) -> int:
        return len(self._mean)

    def project(self, vectors: Array) -> Array:
        return vectors

    def encode(self, vectors: Array, codes: Array) -> Array:
        nonzero_mask = get_nonzero_mask(vectors)
        levels = (vectors - self._mean) / self._scales
        steps = np.maximum(levels.max(axis=1), -levels.min(axis=1)) * nonzero_mask / MAX_LEVEL
        np.rint(levels * invert_positive(steps)[:, None], out=levels)
        mean_scales = invert_positive(compute_norms(levels * self._scales * steps[:, None] + self._mean)) * nonzero_mask
        factors = np.stack([mean_scales - 1, mean_scales * steps], axis=1).astype("<f2")
        return np.hstack([factors.view(np.uint8), (levels + ZERO_LEVEL).astype(np.uint8)])

    def decode(self, codes: Array, rerank_data: Array) -> Array:
        mean_scales, steps, levels = _unpack(rerank_data)
        return np.asarray(mean_scales[:, None] * self._mean + steps[:, None] * self._scales * levels)

    def estimate_cosines(self, projected_query: Array, codes: Array, rerank_data: Array) -> Array:
        mean_scales, steps, levels = _unpack(rerank_data)
        products = np.vecdot(levels, self._scales * projected_query)
        return np.asarray(mean_scales * (self._mean @ projected_query) + steps * products)


def _unpack(rerank_data: Array) -> tuple[Array, Array, Array]:
    """Return each row's `mean_scale`, `step` and `levels`, as float32."""
    factors = rerank_data[:, :FACTOR_BYTES].view("<f2").astype(np.float32)
    levels = (rerank_data[:, FACTOR_BYTES:].view(np.int8) - ZERO_LEVEL).astype(np.float32)
    return factors[:, 0] + 1, factors[:, 1], levels
