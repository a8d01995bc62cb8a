"""Two stacked restricted Boltzmann machines (Salakhutdinov and Hinton 2009), without the fine-tuning."""

from dataclasses import dataclass

import numpy as np

from milvus_phh.hashers.base import Corpus, Hasher
from milvus_phh.matrices import Array, Views, split_rows, to_dense

MIN_HIDDEN_UNITS, UPDATE_COUNT, BATCH_SIZE, LEARNING_RATE = 256, 1000, 32, 0.03
MEDIAN_EPSILON = 1e-9  # so that rounding can't flip the bit of a record that is exactly at a median


@dataclass(kw_only=True)
class StackedRBM(Hasher):
    """An input is binarized at its mean, and a hidden unit or a bit at its median."""

    def fit(self, corpus: Corpus) -> None:
        from sklearn.neural_network import BernoulliRBM

        for view, matrix in corpus.sample.items():
            self.state[f"mean.{view}"] = np.asarray(matrix.mean(axis=0), np.float32)
        visible = np.hstack(list(self._compute_visible_units(corpus.sample).values()))
        rng = np.random.default_rng(self.seed)

        def fit_layer(inputs: Array, unit_count: int) -> Array:
            rbm = BernoulliRBM(unit_count, learning_rate=LEARNING_RATE, batch_size=BATCH_SIZE, random_state=self.seed)
            # Start the biases at the inputs' log odds. Otherwise every hidden unit learns only the activation rates.
            activation_rates = inputs.mean(axis=0).clip(0.001, 0.999)
            rbm.intercept_visible_ = np.log(activation_rates / (1 - activation_rates))
            for _ in range(UPDATE_COUNT):
                rbm.partial_fit(inputs[rng.integers(len(inputs), size=BATCH_SIZE)])
            return np.asarray(rbm.components_.T, np.float64)

        lower_weights = fit_layer(visible, max(MIN_HIDDEN_UNITS, self.bits))
        self.state |= {f"lower.{view}": block for view, block in split_rows(lower_weights, corpus.sample).items()}
        self.state["lower_median"] = np.median(visible @ lower_weights, axis=0) + MEDIAN_EPSILON
        hidden = self._compute_hidden_units(corpus.sample)
        self.state["upper"] = fit_layer(hidden, self.bits)
        self.state["upper_median"] = np.median(hidden @ self.state["upper"], axis=0) + MEDIAN_EPSILON

    def project(self, views: Views) -> Array:
        return np.asarray(self._compute_hidden_units(views) @ self.state["upper"] - self.state["upper_median"])

    def compute_feature_importances(self) -> dict[str, Array]:
        lower_weights = {
            name.removeprefix("lower."): array for name, array in self.state.items() if name.startswith("lower.")
        }
        return {view: weights @ self.state["upper"] for view, weights in lower_weights.items()}

    def _compute_visible_units(self, views: Views) -> dict[str, Array]:
        return {
            view: (to_dense(matrix) > self.state[f"mean.{view}"]).astype(np.float32) for view, matrix in views.items()
        }

    def _compute_hidden_units(self, views: Views) -> Array:
        inputs = sum(units @ self.state[f"lower.{view}"] for view, units in self._compute_visible_units(views).items())
        return np.asarray(inputs > self.state["lower_median"], np.float32)
