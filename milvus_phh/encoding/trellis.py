"""Trellis-coded quantisation (Marcellin and Fischer 1990) of values that are about standard normal.

An axis with b bits has 2^(b+1) levels, assigned in turn to four subsets. One of its bits, with those of the two axes
before it, picks a subset, and the others a level in it. Choosing all those first bits together, by Viterbi's method,
leaves about a quarter less squared error than rounding each value to the best 2^b levels.
"""

from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np

from milvus_phh.matrices import Array

MAX_DEPTH = 6
LEVEL_DEVIATIONS = (0.0, 1.07, 1.22, 1.34, 1.42, 1.47, 1.53)
"""By depth: levels are the quantiles of a normal distribution with this deviation."""
SQUARED_ERRORS = np.array([1, 0.317, 0.089, 0.0243, 0.0064, 0.00166, 0.00042])
"""By depth: the squared error that is left."""
GRID_SIZE, CELLS_PER_DEVIATION = 2048, 200  # of the lookup table that maps a value to its nearest levels
_BIT_VALUES = np.array([128, 64, 32, 16, 8, 4, 2, 1], np.uint8)


def allocate_bits(importance: Array, bit_count: int) -> Array:
    """Return each axis's depth. Each of `bit_count` bits goes to the axis where it lowers the weighted error most."""
    gains = importance[:, None] * -np.diff(SQUARED_ERRORS)
    best = np.argsort(-gains.ravel(), kind="stable")[:bit_count]
    return np.bincount(best // MAX_DEPTH, minlength=len(importance)).astype(np.uint8)


def compute_normal_levels() -> Array:
    """Return the quantization levels, with a row for each depth."""
    levels = np.zeros((MAX_DEPTH + 1, 2 ** (MAX_DEPTH + 1)), np.float32)
    for bits in range(1, MAX_DEPTH + 1):
        count, normal = 2 ** (bits + 1), NormalDist(0, LEVEL_DEVIATIONS[bits])
        levels[bits, :count] = [normal.inv_cdf((level + 0.5) / count) for level in range(count)]
    return levels


@dataclass(frozen=True)
class Trellis:
    depths: Array
    """The number of bits for each axis: positive, in descending order."""
    importance: Array
    levels: Array

    @property
    def byte_count(self) -> int:
        return -(-int(self.depths.sum()) // 8)

    def encode(self, values: Array) -> tuple[Array, Array]:
        """For (axes, rows): each row's bytes, one plane of bits after another, and the values that they stand for."""
        cells = np.clip(values * CELLS_PER_DEVIATION + GRID_SIZE / 2, 0, GRID_SIZE - 1).astype(np.uint16)
        path = self._find_best_path(cells)
        cells += _get_subsets(path.T).T * np.uint16(GRID_SIZE)
        indices, quantized = np.empty(cells.shape, np.uint8), np.empty(cells.shape, np.float32)
        for axis, bits in enumerate(self.depths):
            self._tables[0][bits].take(cells[axis], out=indices[axis], mode="clip")
            self.levels[bits].take(indices[axis], out=quantized[axis], mode="clip")
        planes = [indices[:count] >> shift & 1 for shift, count in enumerate(self._plane_sizes[1:], 2)]
        padding = np.zeros((-int(self.depths.sum()) % 8, path.shape[1]), np.uint8)
        octets = np.vstack([path, *planes, padding]).reshape(self.byte_count, 8, path.shape[1])
        return np.einsum("ijk,j->ki", octets, _BIT_VALUES), quantized  # packbits is slow along this axis

    def decode(self, data: Array) -> Array:
        path, *planes, _ = np.split(np.unpackbits(data, axis=1), np.cumsum(self._plane_sizes), axis=1)
        indices = _get_subsets(path)
        for shift, plane in enumerate(planes, 2):
            indices[:, : plane.shape[1]] += plane * np.uint8(2**shift)
        return np.asarray(self.levels.take(indices + self.depths.astype(np.int16) * np.int16(self.levels.shape[1])))

    @cached_property
    def _plane_sizes(self) -> list[int]:
        return [int((self.depths > plane).sum()) for plane in range(self.depths[0])]

    @cached_property
    def _tables(self) -> tuple[Array, Array]:
        """By depth, subset and cell of the grid: the nearest level, and its squared error."""
        centres = (np.arange(GRID_SIZE, dtype=np.float32) + 0.5 - GRID_SIZE / 2) / CELLS_PER_DEVIATION
        nearest, errors = (
            np.zeros((MAX_DEPTH + 1, 4, GRID_SIZE), np.uint8),
            np.zeros((MAX_DEPTH + 1, 4, GRID_SIZE), np.float32),
        )
        for bits in set(self.depths.tolist()):
            squares = (self.levels[bits, : 2 ** (bits + 1)].reshape(-1, 4, 1) - centres) ** 2
            nearest[bits], errors[bits] = 4 * squares.argmin(axis=0) + np.arange(4)[:, None], squares.min(axis=0)
        return nearest, errors

    def _find_best_path(self, cells: Array) -> Array:
        """(axes, rows) of first bits. A state is the last such bit and the one before it."""
        axes, rows = cells.shape
        costs, predecessors = np.full((2, 2, rows), np.inf, np.float32), np.empty((axes, 2, 2, rows), bool)
        costs[0, 0] = 0
        for axis in range(axes):
            table = self._tables[1][self.depths[axis]] * self.importance[axis]
            errors = table.take(cells[axis], axis=1, mode="clip").reshape(2, 2, rows)
            from_zero, from_one = costs[:, 0] + errors, costs[:, 1] + errors[::-1]
            np.less(from_one, from_zero, out=predecessors[axis])
            costs = np.minimum(from_zero, from_one)
        best = costs.reshape(4, rows).argmin(axis=0)
        path, last, before = np.empty((axes, rows), bool), best >= 2, best % 2 == 1
        for axis in reversed(range(axes)):
            path[axis] = last
            options = predecessors[axis, 0] ^ (
                last & (predecessors[axis, 0] ^ predecessors[axis, 1])
            )  # faster than np.where
            last, before = before, options[0] ^ (before & (options[0] ^ options[1]))
        return path.view(np.uint8)


def _get_subsets(path: Array) -> Array:
    """Map (rows, axes) first bits to subset numbers from 0 to 3."""
    subsets = path + path
    subsets[:, 2:] ^= subsets[:, :-2].copy("K")
    subsets[:, 1:] |= path[:, :-1]
    return np.asarray(subsets)
