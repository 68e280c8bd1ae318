import os
import tempfile


def pytest_configure(config):
    """Keeps compiled code out of the user's own cache. Workers and other children share it."""
    if "NEUROPIL_CACHE" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="neuropil-tests-")
        os.environ["NEUROPIL_CACHE"] = folder.name
        config.add_cleanup(folder.cleanup)
