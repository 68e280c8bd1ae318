"""Nets as scikit-learn estimators. Settings that its own MLPs have keep their names."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from neuropil import layers, losses, optim
from neuropil.ir.tensor import LARGEST_INDEX, Array
from neuropil.language import Ensemble, Net
from neuropil.model.model import Model
from neuropil.training.callbacks import EarlyStopping
from neuropil.training.extras import needing_extra
from neuropil.training.trainer import Trainer

with needing_extra("sklearn", "neuropil.sklearn"):
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
    from sklearn.model_selection import train_test_split
    from sklearn.utils import check_random_state, check_scalar, compute_sample_weight
    from sklearn.utils.multiclass import check_classification_targets, unique_labels
    from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

__all__ = ["NetClassifier", "NetRegressor"]

_DTYPES = (np.float64, np.float32)


class _NetEstimator(BaseEstimator):  # type: ignore[misc]
    _LEAST: ClassVar[dict[str, tuple[type, int]]] = {
        "alpha": (Real, 0), "batch_size": (Integral, 1), "learning_rate_init": (Real, 0),
        "max_iter": (Integral, 1), "tol": (Real, 0), "n_iter_no_change": (Integral, 1),
    }  # fmt: skip

    def __init__(
        self,
        hidden: int | Sequence[int] = (100,),
        *,
        build: Callable[[Ensemble], Ensemble] | None = None,
        alpha: float = 1e-4,
        batch_size: int = 64,
        learning_rate_init: float = 1e-3,
        max_iter: int = 200,
        tol: float = 1e-4,
        n_iter_no_change: int = 10,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        shuffle: bool = True,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
        device: str = "cpu",
        threads: int | None = None,
    ) -> None:
        self.hidden, self.build, self.alpha, self.batch_size = hidden, build, alpha, batch_size
        self.learning_rate_init, self.max_iter, self.tol = learning_rate_init, max_iter, tol
        self.n_iter_no_change, self.early_stopping = n_iter_no_change, early_stopping
        self.validation_fraction, self.shuffle = validation_fraction, shuffle
        self.random_state, self.verbose = random_state, verbose
        self.device, self.threads = device, threads

    @property
    def model_(self) -> Model:
        """The fitted model. Its input is `"x"`, and its output the logits or the predictions."""
        check_is_fitted(self)
        return self._trainer.model

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_trainer")

    def _add_head(self, hidden: Ensemble, y: Array) -> None:
        raise NotImplementedError

    def _start(self, x: Array, y: Array) -> None:
        for name, (kind, least) in self._LEAST.items():
            check_scalar(getattr(self, name), name, kind, min_val=least)
        net = Net()
        hidden = net.add_input("x", x.shape[1])
        if self.build is None:
            for units in np.atleast_1d(self.hidden).tolist():
                hidden = layers.relu(layers.dense(hidden, units))
        elif not isinstance(hidden := self.build(hidden), Ensemble):
            raise TypeError(f"build must return the last hidden ensemble, not {hidden!r}")
        self._add_head(hidden if len(hidden.shape) == 1 else layers.flatten(hidden), y)
        seed = int(check_random_state(self.random_state).randint(LARGEST_INDEX))
        model = Model(net, seed=seed, dtype=x.dtype, device=self.device, threads=self._threads())
        self._trainer = Trainer(model, optim.Adam(), batch_size=self.batch_size)
        self.loss_curve_: list[float] = []
        self.validation_loss_curve_: list[float] = []

    def _threads(self) -> int | None:
        """With `n_jobs`, joblib tells each worker its share of the cores by this variable."""
        share = os.environ.get("OMP_NUM_THREADS", "")
        return (int(share) or None) if self.threads is None and share.isdigit() else self.threads

    def _train(self, x: Array, y: Array, weights: Array, until_done: bool) -> Self:
        trainer, validation, callbacks = self._trainer, None, []
        trainer.shuffle = self.shuffle
        trainer.optimizer.lr, trainer.optimizer.l2 = self.learning_rate_init, self.alpha
        data = (x, y, weights) if weights.all() else tuple(a[weights != 0] for a in (x, y, weights))
        if until_done and self.early_stopping:
            parts = train_test_split(
                *data,
                test_size=self.validation_fraction,
                random_state=trainer.model._engine.seed,
                stratify=data[1] if is_classifier(self) else None,
            )
            data, validation = tuple(parts[::2]), tuple(parts[1::2])
        if until_done:
            monitor, restore = ("val_loss", True) if validation else ("loss", False)
            callbacks = [EarlyStopping(monitor, self.n_iter_no_change, restore, min_delta=self.tol)]
        history = trainer.fit(
            data,
            epochs=self.max_iter if until_done else 1,
            validation=validation,
            callbacks=callbacks,
            progress=bool(self.verbose),
        )
        self.loss_curve_ += history["loss"]
        self.validation_loss_curve_ += history.get("val_loss", [])
        self.n_iter_, self.loss_ = len(self.loss_curve_), self.loss_curve_[-1]
        return self

    def _outputs(self, x: ArrayLike) -> Array:
        model = self.model_
        outputs: Array = model.predict(validate_data(self, x, dtype=_DTYPES, reset=False))
        return outputs

    def __getstate__(self) -> dict[str, Any]:
        """The trainer travels as its snapshot, so that `partial_fit` goes on as it would have."""
        state = dict(super().__getstate__())
        if "_trainer" in state:
            with TemporaryDirectory() as folder:
                self._trainer.save(path := Path(folder, "trainer"))
                state["_trainer"] = path.read_bytes()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_trainer" in state:
            with TemporaryDirectory() as folder:
                (path := Path(folder, "trainer")).write_bytes(state["_trainer"])
                self._trainer = Trainer.load(path, device=self.device, threads=self._threads())


def _weights(sample_weight: ArrayLike | None, x: Array) -> Array:
    weights: Array = _check_sample_weight(sample_weight, x, ensure_non_negative=True)
    if not weights.any():
        raise ValueError("every sample weight is zero")
    return weights


class NetClassifier(ClassifierMixin, _NetEstimator):  # type: ignore[misc]
    """A net trained by Adam on cross-entropy.

    It has a ReLU layer for each size in `hidden`, unless `build` is given: a function from the
    input ensemble to the last hidden one.
    """

    def __init__(
        self,
        hidden: int | Sequence[int] = (100,),
        *,
        build: Callable[[Ensemble], Ensemble] | None = None,
        alpha: float = 1e-4,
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
        if isinstance(self.class_weight, str):
            raise ValueError("partial_fit sees only some examples, so class_weight must be a dict")
        return self._fit(X, y, sample_weight, classes, is_new, until_done=False)

    def _fit(
        self, x: Any, y: Any, sample_weight: Any, classes: Any, is_new: bool, until_done: bool
    ) -> Self:
        x, y = validate_data(self, x, y, dtype=_DTYPES, reset=is_new)
        check_classification_targets(y)
        known = unique_labels(y if classes is None else classes) if is_new else self.classes_
        if len(known) < 2:
            raise ValueError(f"a classifier needs two classes or more, but y has 1 class: {known}")
        if len(unknown := np.setdiff1d(y, known)):
            raise ValueError(f"y has labels that are not among the classes {known}: {unknown}")
        weights = _weights(sample_weight, x)
        if until_done:
            weights = weights * compute_sample_weight(self.class_weight, y)
        elif isinstance(self.class_weight, Mapping):  # a batch may lack some of its classes
            weights = weights * [self.class_weight.get(label, 1.0) for label in y]
        self.classes_: Array = known
        if is_new:
            self._start(x, y)
        return self._train(x, np.searchsorted(known, y), weights, until_done)

    def _add_head(self, hidden: Ensemble, y: Array) -> None:
        logits = layers.dense(hidden, len(self.classes_), name="output")
        losses.cross_entropy(logits, "y", sample_weight="sample_weight")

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


class NetRegressor(RegressorMixin, _NetEstimator):  # type: ignore[misc]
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
            self, x, y, dtype=_DTYPES, multi_output=True, y_numeric=True, reset=is_new
        )
        weights, columns = _weights(sample_weight, x), y.reshape(len(y), -1)
        if is_new:
            self._start(x, columns)
            self._target_shape = y.shape[1:]
        return self._train(x, columns, weights, until_done)

    def _add_head(self, hidden: Ensemble, y: Array) -> None:
        prediction = layers.dense(hidden, y.shape[1], name="output")
        losses.mse(prediction, "y", sample_weight="sample_weight")

    def predict(self, X: ArrayLike) -> Array:
        """In the shape that `y` had."""
        return self._outputs(X).reshape(-1, *self._target_shape)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
