import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

import pytest


def _call(folder, name, *arguments, **settings):
    os.chdir(folder)
    multiprocessing.set_start_method("fork", force=True)  # for quick loader workers
    # Each operation is slow on this device, and the search over more penalties has its own tests.
    import_module("recipes.features.logistic").PENALTIES = (1.0, 0.1)
    import_module("recipes.run.report.plots")._url = lambda _: ""
    return getattr(import_module("tests.simulated_gpu.scenarios"), name)(*arguments, **settings)


@pytest.fixture(scope="session")
def gpu():
    """Calls a function of `scenarios`, by name, in the process that has the second device."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda *call, **more: process.submit(_call, Path.cwd(), *call, **more).result()
