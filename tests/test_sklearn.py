import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits, make_classification
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from threadpoolctl import threadpool_limits

from neuropil import layers
from neuropil.sklearn import NetClassifier, NetRegressor

X, NUMBERS = make_classification(200, 4, flip_y=0.2, random_state=0)
LABELS = np.array(["no", "yes"])[NUMBERS]


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """The suite runs on all cores, where NumPy's threads would spin against each other."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with threadpool_limits(1):
        yield


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("kind", [NetClassifier, NetRegressor])
def test_scikit_learns_own_checks(kind):
    results = check_estimator(kind())
    assert sum(result["status"] == "passed" for result in results) > 50


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_digits_are_classified_as_well_as_by_scikit_learns_mlp():
    x, y = load_digits(return_X_y=True)
    folds = StratifiedKFold(3, shuffle=True, random_state=0)
    ours, theirs = (
        cross_val_score(kind(random_state=0), x, y, cv=folds).mean()
        for kind in (NetClassifier, MLPClassifier)
    )
    assert ours >= theirs


def test_a_grid_search_in_two_processes_over_a_pipeline_of_a_dataframe():
    frame = pd.DataFrame(X, columns=list("abcd"))
    pipeline = make_pipeline(StandardScaler(), NetClassifier(max_iter=30, random_state=0))
    grid = {"netclassifier__learning_rate_init": [0.0, 1e-2]}
    search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2, error_score="raise").fit(frame, LABELS)
    assert search.best_params_ == {"netclassifier__learning_rate_init": 1e-2}
    assert search.best_score_ > 0.7
    assert set(search.predict(frame)) == {"no", "yes"}
    assert np.allclose(search.predict_proba(frame).sum(axis=1), 1)


def test_a_new_seed_rate_or_weighting_compiles_nothing(monkeypatch):
    import llvmlite.binding

    NetClassifier(max_iter=1, random_state=0).fit(X, LABELS).predict(X)
    monkeypatch.delattr(llvmlite.binding.TargetMachine, "emit_object")
    other = NetClassifier(
        max_iter=1, random_state=1, learning_rate_init=0.1, alpha=0.01, class_weight="balanced"
    )
    assert other.fit(X, LABELS, np.arange(200)).score(X, LABELS) > 0.5


def test_partial_fit_goes_on_after_pickling():
    first = NetClassifier(random_state=0, class_weight={"yes": 2})
    with pytest.raises(ValueError, match="classes must be passed"):
        first.partial_fit(X, LABELS)
    first.partial_fit(X[NUMBERS == 0], LABELS[NUMBERS == 0], classes=["yes", "no"])
    second = pickle.loads(pickle.dumps(first))
    for estimator in first, second:
        estimator.partial_fit(X, LABELS)
    assert second.n_iter_ == 2
    assert np.array_equal(first.predict_proba(X), second.predict_proba(X))
    with pytest.raises(ValueError, match=r"not among the classes.*maybe"):
        first.partial_fit(X[:1], ["maybe"])


def test_early_stopping_ends_with_the_best_epoch():
    settings = {"learning_rate_init": 0.03, "early_stopping": True, "random_state": 0, "tol": 0}
    stopped = NetClassifier(n_iter_no_change=3, **settings).fit(X, LABELS)
    best = int(np.argmin(stopped.validation_loss_curve_)) + 1
    assert stopped.n_iter_ == best + 3
    shorter = NetClassifier(max_iter=best, **settings).fit(X, LABELS)
    assert np.array_equal(stopped.predict_proba(X), shorter.predict_proba(X))


def test_class_weights_are_sample_weights():
    by_class = NetClassifier(max_iter=20, random_state=0, class_weight={"no": 1, "yes": 20})
    by_sample = NetClassifier(max_iter=20, random_state=0).fit(X, LABELS, 1 + 19 * NUMBERS)
    assert np.array_equal(by_class.fit(X, LABELS).predict_proba(X), by_sample.predict_proba(X))
    assert np.mean(by_class.predict(X) == "yes") > 0.7


def test_build_makes_the_hidden_part():
    def build(x):
        return layers.tanh(layers.conv1d(layers.reshape(x, (1, 4)), 8, 2, name="mine"))

    targets = np.stack([X[:, 0] - X[:, 1], X[:, 2]], axis=1)
    fitted = NetRegressor(build=build, learning_rate_init=1e-2, random_state=0).fit(X, targets)
    assert "mine.weight" in fitted.model_.params
    assert fitted.score(X, targets) > 0.95
    with pytest.raises(TypeError, match="build must return"):
        NetRegressor(build=lambda x: None).fit(X, targets)
    with pytest.raises(ValueError, match="max_iter == 0"):
        NetRegressor(max_iter=0).fit(X, targets)


@pytest.mark.parametrize(
    ("class_weight", "message"),
    [
        ({"no": -0.5}, "class_weight cannot be negative"),
        ({"no": 0, "yes": 0}, "weight.*zero"),
        ({"No": 2}, "classes.*'no'"),
        ([1, 2], "class_weight"),
    ],
)
def test_bad_class_weights_are_named(class_weight, message):
    classifier = NetClassifier(max_iter=1, class_weight=class_weight)
    with pytest.raises(ValueError, match=message):
        classifier.fit(X, LABELS)
    with pytest.raises(ValueError, match=message):
        classifier.partial_fit(X, LABELS, classes=["no", "yes"])


def test_a_refused_fit_leaves_the_old_net_with_its_own_classes():
    classifier = NetClassifier(max_iter=1, random_state=0).fit(X, LABELS)
    before = classifier.predict(X)
    with pytest.raises(ValueError, match="max_iter"):
        classifier.set_params(max_iter=0).fit(X, NUMBERS)
    assert np.array_equal(classifier.predict(X), before)


def test_too_few_examples_to_hold_out_names_the_setting():
    with pytest.raises(ValueError, match=r"validation_fraction=0\.1"):
        NetClassifier(early_stopping=True).fit(X[:8], np.arange(8) % 2)
