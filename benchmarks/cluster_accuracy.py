"""Test accuracy and traffic of each strategy after 5 epochs of the Fashion-MNIST job.

python -m benchmarks.cluster_accuracy [--spark] [--workers 2 4] [--seeds 0 1 2]
"""

import argparse
import os
import sys
from statistics import mean

from benchmarks import cluster_job as job
from neuropil import parallel

STRATEGIES = ("AllReduce", "Sharing", "Averaging")


def spark_session():
    from pyspark.sql import SparkSession

    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    builder = SparkSession.builder.master("local[2]").config("spark.driver.memory", "4g")
    builder = builder.config("spark.ui.enabled", "false")
    return builder.config("spark.ui.showConsoleProgress", "false").getOrCreate()


def as_dataframe(session, images, labels):
    import pyarrow

    offsets = pyarrow.array(range(0, images.size + 1, images.shape[1]), pyarrow.int32())
    column = pyarrow.ListArray.from_arrays(offsets, images.ravel())
    return session.createDataFrame(pyarrow.table({"image": column, "label": labels}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spark", action="store_true", help="Averaging on Spark, not threads")
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=STRATEGIES)
    parser.add_argument("--workers", nargs="+", type=int, default=[2, 4])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()
    train, test = job.read("train"), job.read("t10k")
    if options.spark:
        session, options.strategies = spark_session(), ["Averaging"]
        train = as_dataframe(session, *train)
    for workers in options.workers:
        cluster = parallel.Spark(session, workers) if options.spark else parallel.Threads(workers)
        for name in options.strategies:
            scores, ratios = [], []
            for seed in options.seeds:
                trainer = job.new_trainer(seed, getattr(parallel, name)(), cluster)
                trainer.fit(train, epochs=options.epochs, progress=False)
                scores.append(100 * trainer.model.test(test)["accuracy"])
                ratios.append(trainer.stats.dense_bytes / trainer.stats.bytes_sent)
                print(f"  seed {seed}: {scores[-1]:.2f}%", flush=True)  # minutes each on Spark
            each = " ".join(f"{score:.2f}" for score in scores)
            print(
                f"{name} on {cluster}: {mean(scores):.2f}% ({each}); "
                f"dense bytes / bytes sent {mean(ratios):.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
