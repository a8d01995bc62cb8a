"""The interface of a rescorer, which estimates cosines from a few bytes per record: its rerank data."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from milvus_phh.encoding.distribution import VectorDistribution
from milvus_phh.matrices import Array


class Rescorer(ABC):
    """A quantizer of unit vectors. Similarities are computed in the space that `project` maps vectors to.

    Attributes:
        arrays: The trained parameters, as the encoder file stores them.
        distribution: Statistics of the projected training vectors. None for an encoder of format 1.
    """

    reads_code: ClassVar[bool] = False
    """Whether decoding needs the record's whole code as well as its rerank data."""

    distribution: VectorDistribution | None = None

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.arrays = arrays

    @property
    @abstractmethod
    def byte_count(self) -> int:
        """The length of one record's rerank data."""

    @property
    def ascii_suffix_byte_count(self) -> int:
        """How many of its last bytes are always from 1 to 127, and so can be stored as text unchanged."""
        return 0

    @property
    def mean_cosine(self) -> float:
        """The expected cosine between two random records."""
        return self.distribution.mean_cosine if self.distribution else 0.0

    @abstractmethod
    def project(self, vectors: Array) -> Array:
        """Map (rows, dimension) unit vectors to the rescorer's space. A zero row stays zero."""

    @abstractmethod
    def encode(self, vectors: Array, codes: Array) -> Array:
        """Return the uint8 (rows, byte_count) rerank data of unit or zero `vectors`, whose codes are `codes`."""

    @abstractmethod
    def decode(self, codes: Array, rerank_data: Array) -> Array:
        """Return the estimate of `project` for each encoded vector."""

    @abstractmethod
    def estimate_cosines(self, projected_query: Array, codes: Array, rerank_data: Array) -> Array:
        """Return each encoded vector's estimated cosine with one projected query.

        Equal rows must get equal values. So no matrix product is used, in which a row's sum depends on its index.
        """

    def center(self, projected_vectors: Array) -> Array:
        """Return each vector's direction from the training mean, as a unit row. A zero row stays zero."""
        return self.distribution.center(projected_vectors) if self.distribution else projected_vectors

    def decode_centered(self, codes: Array, rerank_data: Array) -> Array:
        return self.center(self.decode(codes, rerank_data))

    def convert_to_cosines(self, products: Array) -> Array:
        """Convert dot products between rows of `decode_centered` to the cosines that they estimate."""
        return products
