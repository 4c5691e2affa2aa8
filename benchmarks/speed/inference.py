"""`embed`, `predict`, `evaluate`, `export` and `run_onnx.py`."""

import runpy
from collections.abc import Callable
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.speed import OURS, Contest, Contests, Cost, Costs, Material
from benchmarks.speed.material import for_its_library, images, model
from benchmarks.speed.peers import inference as peers
from benchmarks.speed.peers import onnx_loop
from benchmarks.speed.timing import race, run_python
from recipes.embed import embed
from recipes.evaluate import evaluate
from recipes.export import export
from recipes.predict import predict
from toolkit.support.devices import cpu_multiplies

COMMAND, PYTHON = "command", "Python"
_FUNCTIONS: dict[str, Any] = {f.__name__: f for f in (embed, predict, evaluate, export)}
_SMALL = (32, 32)
_numbers = count()


def inference_contests(material: Material) -> Contests:
    first, photos, small = material.encoders[0], material.photos, material.small_encoder

    def on_images(command: str, interface: str, name: str, precision: str = "fp32") -> Contest:
        run = partial(_on_images, material, command, interface, name, precision)
        case = name if precision == "fp32" else f"{name}, {precision}"
        if name == small:
            return Contest(command, interface, case, material.small_images, "images of 32 px", run)
        count = 2 * photos if command == "evaluate" else photos  # enough for five folds
        return Contest(command, interface, case, count, "photos", run)

    for name in material.encoders[1:]:
        yield on_images("embed", COMMAND, name)
    if cpu_multiplies(torch.bfloat16):
        yield on_images("embed", COMMAND, material.encoders[1], "bf16")
    ranks = partial(_on_two_ranks, material)
    yield Contest("embed", "--devices 2", first, material.photos_for_ranks, "photos", ranks)
    for command in ("embed", "predict", "evaluate"):
        yield on_images(command, COMMAND, first)
        yield on_images(command, PYTHON, small)
    for interface, onnx in ((COMMAND, False), (PYTHON, False), (COMMAND, True)):
        case, run = " and ".join(material.exported), partial(_export, material, interface, onnx)
        yield Contest("export --onnx" if onnx else "export", interface, case, 1, "model", run)
    for interface in (COMMAND, PYTHON):
        run = partial(_run_onnx, material, interface)
        yield Contest("run_onnx.py", interface, first, photos, "photos", run)


def _new_path(material: Material, suffix: str = "") -> Path:
    return material.scratch / f"output-{next(_numbers)}{suffix}"


def _ours(interface: str, command: str, *arguments: Any, **options: Any) -> Cost | None:
    if interface == PYTHON:
        return _FUNCTIONS[command](*arguments, **options)
    flags = [f"--{key}" if value is True else f"--{key}={value}" for key, value in options.items()]
    return run_python(["-m", "recipes.cli", command, *arguments, *flags])[0]


def _peer(interface: str, command: str, *arguments: Any) -> Cost | None:
    if interface == PYTHON:
        return getattr(peers, command)(*map(str, arguments))
    return run_python(["-m", peers.__name__, command, *arguments])[0]


def _on_images(
    material: Material, command: str, interface: str, name: str, precision: str, size: int
) -> Costs:
    is_small = name == material.small_encoder
    folder = images(material.scratch, size, _SMALL if is_small else material.photo_size)
    ours = model(material.scratch, name, _SMALL[0] if is_small else 224)
    theirs = for_its_library(ours)

    def outputs() -> list[Path]:
        return [] if command == "evaluate" else [_new_path(material, ".npz")]

    def loop(*more: str) -> Cost | None:
        return _peer(interface, command, theirs, folder, *outputs(), *more)

    library = "timm" if theirs.startswith(("timm/", "local-dir:")) else "transformers"
    library += " and scikit-learn" if command == "evaluate" else ""
    jobs: dict[str, Callable[[], Any]] = {
        OURS: lambda: _ours(interface, command, ours, folder, *outputs(), precision=precision)
    }
    if precision == "fp32":
        jobs[library] = loop
    else:
        jobs[f"{library} under autocast"] = partial(loop, precision)
    return race(jobs, warm_up=False)


def _on_two_ranks(material: Material, size: int) -> Costs:
    folder = images(material.scratch, size, material.photo_size)
    words = ["-m", "recipes.cli", "embed", model(material.scratch, material.encoders[0]), folder]
    costs, features = {}, []
    for name, devices in ((OURS, 2), ("one rank", 1)):
        output = _new_path(material, ".npz")
        costs[name], _ = run_python([*words, output, f"--devices={devices}"], OMP_NUM_THREADS="1")
        features.append(np.load(output)["features"])
    np.testing.assert_array_equal(*features)
    return costs


def _export(material: Material, interface: str, onnx: bool, size: int) -> Costs:
    ours = model(material.scratch, material.exported[size > 1])
    theirs, options = for_its_library(ours), {"onnx": True} if onnx else {}
    jobs = {
        OURS: lambda: _ours(interface, "export", ours, _new_path(material), **options),
        "timm": lambda: _peer(interface, "export", theirs, _new_path(material), *options),
    }
    return race(jobs, warm_up=False)


@cache
def _exported(material: Material) -> Path:
    folder = _new_path(material)
    _ours(COMMAND, "export", model(material.scratch, material.encoders[0]), folder, onnx=True)
    return folder


def _run_onnx(material: Material, interface: str, size: int) -> Costs:
    folder = _exported(material)
    paths = sorted(images(material.scratch, size, material.photo_size).rglob("*.jpg"))
    program, graph = folder / "run_onnx.py", folder / "model.onnx"
    jobs: dict[str, Callable[[], Any]]
    if interface == PYTHON:  # one image at a time, as in a server
        ours, theirs = runpy.run_path(str(program))["Model"](graph), onnx_loop.Loop(graph)
        jobs = {
            OURS: lambda: [ours.classify(path) for path in paths],
            "ONNX Runtime": lambda: [theirs.classify([path]) for path in paths],
        }
    else:
        jobs = {
            OURS: lambda: run_python([program, *paths])[0],
            "ONNX Runtime": lambda: run_python([onnx_loop.__file__, graph, *paths])[0],
        }
    return race(jobs, warm_up=False)
