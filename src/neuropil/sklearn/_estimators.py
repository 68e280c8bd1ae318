"""The classifier and the regressor: their targets, losses and predictions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import validate_data

from neuropil import losses
from neuropil.ir.tensor import Array
from neuropil.language import Ensemble
from neuropil.sklearn._base import DTYPES, NetEstimator, checked_weights


class NetClassifier(ClassifierMixin, NetEstimator):  # type: ignore[misc]
    """A net trained by Adam on cross-entropy.

    It has a ReLU layer for each size in `hidden`, unless `build` is given: a function from the
    input ensemble to the last hidden one.
    """

    def __init__(
        self,
        hidden: int | Sequence[int] = (100,),
        *,
        build: Callable[[Ensemble], Ensemble] | None = None,
        alpha: float = 5e-4,
        batch_size: int = 64,
        learning_rate_init: float = 1e-3,
        max_iter: int = 200,
        tol: float = 1e-4,
        n_iter_no_change: int = 10,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        class_weight: Mapping[Any, float] | str | None = None,
        shuffle: bool = True,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
        device: str = "cpu",
        threads: int | None = None,
    ) -> None:
        super().__init__(
            hidden, build=build, alpha=alpha, batch_size=batch_size,
            learning_rate_init=learning_rate_init, max_iter=max_iter, tol=tol,
            n_iter_no_change=n_iter_no_change, early_stopping=early_stopping,
            validation_fraction=validation_fraction, shuffle=shuffle, random_state=random_state,
            verbose=verbose, device=device, threads=threads,
        )  # fmt: skip
        self.class_weight = class_weight

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Trains a new net, until its loss stops falling or for `max_iter` epochs."""
        return self._fit(X, y, sample_weight, None, is_new=True, until_done=True)

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """One more epoch on these examples. The first call needs all the `classes`."""
        is_new = not self.__sklearn_is_fitted__()
        if is_new and classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit")
        if not (is_new or classes is None or np.array_equal(unique_labels(classes), self.classes_)):
            raise ValueError(f"classes={classes!r} is not the same as before: {self.classes_!r}")
        return self._fit(X, y, sample_weight, classes, is_new, until_done=False)

    def _fit(
        self, x: Any, y: Any, sample_weight: Any, classes: Any, is_new: bool, until_done: bool
    ) -> Self:
        x, y = validate_data(self, x, y, dtype=DTYPES, reset=is_new)
        check_classification_targets(y)
        known = unique_labels(y if classes is None else classes) if is_new else self.classes_
        if len(known) < 2:
            raise ValueError(f"a classifier needs two classes or more, but y has 1 class: {known}")
        if len(unknown := np.setdiff1d(y, known)):
            raise ValueError(f"y has labels that are not among the classes {known}: {unknown}")
        if until_done or self.class_weight is None:
            by_class = compute_sample_weight(self.class_weight, y)
        else:
            by_class = _weights_of_batch(self.class_weight, known, y)
        if by_class.min() < 0:
            raise ValueError(f"class_weight cannot be negative, as in {self.class_weight!r}")
        weights = checked_weights(checked_weights(sample_weight, x) * by_class, x)
        if is_new:
            self._start(x, weights, len(known), losses.cross_entropy)
            self.classes_: Array = known
        return self._train(x, np.searchsorted(known, y), weights, until_done)

    def predict(self, X: ArrayLike) -> Array:
        """The likeliest of `classes_` for each example."""
        best = self._outputs(X).argmax(axis=1)
        return np.asarray(self.classes_[best])

    def predict_log_proba(self, X: ArrayLike) -> Array:
        """A column for each of `classes_`."""
        logits = self._outputs(X)
        return np.asarray(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))

    def predict_proba(self, X: ArrayLike) -> Array:
        """A column for each of `classes_`."""
        return np.asarray(np.exp(self.predict_log_proba(X)))


class NetRegressor(RegressorMixin, NetEstimator):  # type: ignore[misc]
    """As `NetClassifier`, but on the squared error. `y` may have several columns."""

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Trains a new net, until its loss stops falling or for `max_iter` epochs."""
        return self._fit(X, y, sample_weight, is_new=True, until_done=True)

    def partial_fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """One more epoch on these examples."""
        return self._fit(X, y, sample_weight, not self.__sklearn_is_fitted__(), until_done=False)

    def _fit(self, x: Any, y: Any, sample_weight: Any, is_new: bool, until_done: bool) -> Self:
        x, y = validate_data(
            self, x, y, dtype=DTYPES, multi_output=True, y_numeric=True, reset=is_new
        )
        weights, columns = checked_weights(sample_weight, x), y.reshape(len(y), -1)
        if is_new:
            self._start(x, weights, columns.shape[1], losses.mse)
            self._target_shape = y.shape[1:]
        return self._train(x, columns, weights, until_done)

    def predict(self, X: ArrayLike) -> Array:
        """In the shape that `y` had."""
        return self._outputs(X).reshape(-1, *self._target_shape)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _weights_of_batch(class_weight: object, classes: Array, y: Array) -> Array:
    """Unlike scikit-learn's own function, it allows for a batch that lacks some classes."""
    if not isinstance(class_weight, Mapping):
        raise ValueError("partial_fit sees only some examples, so class_weight must be a dict")
    if set(classes) - set(class_weight) and set(class_weight) - set(classes):
        raise ValueError(f"class_weight is for {list(class_weight)}, but the classes are {classes}")
    return np.array([class_weight.get(label, 1.0) for label in y])
