"""PHH and SSH as scikit-learn transformers."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, check_non_negative, validate_data

from milvus_phh.errors import InputError
from milvus_phh.hashers import InMemoryCorpus, create_hasher
from milvus_phh.hashers.base import DEFAULT_BITS
from milvus_phh.matrices import Array, Views, to_dense
from milvus_phh.threads import limit_blas_threads

VIEWS = ("embedding", "bow", "tags")


class _HashingTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    _hasher_name: ClassVar[str]
    view: str

    def fit(self, X: Any, y: None = None) -> Self:
        """Fit on `X`: a (rows, features) matrix of the view `self.view`, or a dict of matrices by view. Ignore `y`."""
        settings = self.get_params()
        del settings["view"]
        seed = settings.pop("random_state")
        settings["seed"] = int(seed if isinstance(seed, int | np.integer) else check_random_state(seed).randint(2**31))
        views = self._validate_views(X, reset=True)
        self.hasher_ = create_hasher(self._hasher_name, **settings)
        with limit_blas_threads():
            self.hasher_.fit(InMemoryCorpus(views, settings["seed"]))
        self.widths_ = {view: matrix.shape[1] for view, matrix in views.items()}
        self._n_features_out = self.hasher_.bits
        return self

    def transform(self, X: Any) -> Array:
        """Return a uint8 (rows, bits) matrix of zeros and ones. If `X` is a dict, it may omit views."""
        check_is_fitted(self)
        views = self._validate_views(X, reset=False)
        if any(self.widths_.get(view) != matrix.shape[1] for view, matrix in views.items()):
            raise InputError(f"X must have the views and feature counts that were passed to fit: {self.widths_}.")
        return (self.hasher_.project(views) > 0).astype(np.uint8)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.positive_only = self.view != "embedding"
        tags.transformer_tags.preserves_dtype = []
        return tags

    def _validate_views(self, X: Any, *, reset: bool) -> Views:
        check_options = {"accept_sparse": "csr", "dtype": np.float32, "ensure_min_samples": 2 if reset else 1}
        if isinstance(X, Mapping) and not sparse.issparse(X):
            matrices = {view: check_array(matrix, **check_options) for view, matrix in X.items()}
            check_consistent_length(*matrices.values())
        else:
            matrices = {self.view: validate_data(self, X, reset=reset, **check_options)}
        if not matrices or not matrices.keys() <= set(VIEWS):
            raise InputError(f"The views of X must be among {', '.join(VIEWS)}, not {list(matrices)}.")
        for view in matrices.keys() - {"embedding"}:
            check_non_negative(matrices[view], type(self).__name__)
        return {
            view: (sparse.csr_array if view == "tags" else to_dense)(matrices[view])
            for view in VIEWS
            if view in matrices
        }


class PHH(_HashingTransformer):
    """Probabilistic hypergraph hashing, as in the default hasher `phh`."""

    _hasher_name = "phh"

    def __init__(self, bits: int = DEFAULT_BITS, *, view: str = "embedding", random_state: Any = 0) -> None:
        self.bits = bits
        self.view = view
        self.random_state = random_state


class SSH(_HashingTransformer):
    """Sparse spectral hashing. `sparsity` is the fraction of covariances between features treated as noise."""

    _hasher_name = "ssh"

    def __init__(
        self, bits: int = DEFAULT_BITS, *, sparsity: float = 0.5, view: str = "embedding", random_state: Any = 0
    ) -> None:
        self.bits = bits
        self.sparsity = sparsity
        self.view = view
        self.random_state = random_state
