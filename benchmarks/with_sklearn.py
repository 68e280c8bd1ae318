"""A whole fit in scikit-learn."""

import warnings

from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

from benchmarks import workloads as w


def prepare(workload, threads):
    warnings.simplefilter("ignore", ConvergenceWarning)
    classifier = MLPClassifier(
        [layer.units for layer in workload.layers[:-1] if isinstance(layer, w.Dense)],
        alpha=0.0,
        batch_size=workload.batch,
        learning_rate_init=w.RATE,
        max_iter=w.FIT_EPOCHS,
        n_iter_no_change=w.FIT_EPOCHS,  # so that it trains every epoch
        random_state=0,
    )
    return lambda: classifier.fit(*workload.examples(w.FIT_ROWS)).loss_
