"""Work on the second device. Each function returns plain data, for a test to judge."""

import gc
from collections import Counter
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from unittest import mock

import timm
import torch
from lightning.pytorch import Callback
from torch.utils._pytree import tree_leaves

import recipes.run.callbacks.record
from recipes.augment import Augment
from recipes.augment.view import render_together
from recipes.embed import embed
from recipes.evaluate import evaluate
from recipes.predict import predict
from recipes.support.inputs import Inputs as ModelInputs
from tests.images import folder_of, runner_for
from tests.modules import SaveAt, trainer
from tests.optimizer_cases import CASES, parameters, take_steps
from tests.released.runs import Inputs
from tests.simulated_gpu.device import GPU, OnGPU, SimulatedGPU
from tests.toolkit.batch_sizes import masked
from tests.toolkit.callbacks.spikes import runs as spikes
from toolkit import OptimizerMixin, param_groups
from toolkit.callbacks import SpikeGuard


def count(events):
    return Counter(event.kind for event in events)


def mix_devices():
    with SimulatedGPU():
        return torch.ones(2, 2, device=GPU) @ torch.ones(2, 2)


def _narrow(name):
    """As many tensors as the real model, each of another size, at a thousandth of the work."""
    with torch.device("meta"):
        model = timm.create_model(name)
    for number, layer in enumerate(model.modules()):
        layer._buffers.clear()
        for key, param in layer.named_parameters(recurse=False):
            shape = [min(size, 3) for size in param.shape[:-1]] + [number + 2]
            setattr(layer, key, torch.nn.Parameter(torch.randn(shape)))
    return model


def optimizer_step(case_name, model_name, dtype, grouped):
    """The events of a second step, and the bytes that it leaves on the GPU beside the state."""
    (case,) = [case for case in CASES if case.name == case_name]
    with SimulatedGPU() as gpu:
        model = _narrow(model_name).to(GPU, dtype)
        params = list(model.parameters())
        optimizer = case(param_groups(model) if grouped else params)
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
        gpu.events.clear()
        optimizer.step()
    return count(gpu.events)


def _bytes_on_the_gpu():
    gc.collect()
    hosts = [thing.host for thing in gc.get_objects() if type(thing) is OnGPU]
    return sum(
        {h.untyped_storage().data_ptr(): h.untyped_storage().nbytes() for h in hosts}.values()
    )


def bytes_kept_by_steps(case_name):
    """Beside the state, as a share of the weights'."""
    (case,) = [case for case in CASES if case.name == case_name]
    with SimulatedGPU():
        params = parameters((300, 300), (100, 200), (50,), device=GPU)
        for param in params:
            param.grad = torch.ones_like(param)
        before, optimizer = _bytes_on_the_gpu(), case(params)
        take_steps(optimizer, params, range(2))
        states = [value for state in optimizer.state.values() for value in state.values()]
        kept = _bytes_on_the_gpu() - before - sum(getattr(s, "nbytes", 0) for s in states)
    return kept / sum(param.nbytes for param in params)


def optimizer_steps(case_name, weights, gradients):
    (case,) = [case for case in CASES if case.name == case_name]
    with SimulatedGPU():
        params = [torch.nn.Parameter(weight.to(GPU)) for weight in weights]
        optimizer = case(params)
        for step in gradients:
            for param, gradient in zip(params, step, strict=True):
                param.grad = gradient.to(GPU)
            optimizer.step()
        return [param.detach().cpu() for param in params]


def augment(images, settings):
    with SimulatedGPU() as gpu:
        torch.manual_seed(1)
        view = Augment(**settings)(images.to(GPU))
        syncs = count(gpu.events)["wait"]
        return view.cpu(), syncs


class Phases(Callback):
    """Where in the GPU's events each step's parts begin."""

    def __init__(self, gpu):
        self.gpu, self.starts, self.ends, self.updates = gpu, [], [], []

    def on_train_start(self, trainer, module):
        self.first = len(self.gpu.events)
        optimizer = trainer.optimizers[0]
        optimizer.register_step_post_hook(lambda *_: self.updates[-1].append(len(self.gpu.events)))

    def on_train_batch_start(self, *_):
        self.starts.append(len(self.gpu.events))

    def on_before_optimizer_step(self, *_):
        self.updates.append([len(self.gpu.events)])

    def on_train_batch_end(self, *_):
        self.ends.append(len(self.gpu.events))

    def summary(self):
        events = self.gpu.events
        # After a batch come Lightning's copy of the logged loss, and then the next one's data.
        data = [
            e
            for a, b in zip([self.first, *self.ends], self.starts, strict=False)
            for e in events[a:b]
        ]
        data = [event for event in data if event.file != "recipes/run/assembly.py"]
        steps = [events[a:b] for a, b in pairwise(self.starts)]
        return {
            "data": {kind: n / len(self.starts) for kind, n in count(data).items()},
            "updates": [count(events[span[0] : span[-1]]) for span in self.updates],
            "syncs": [count(step)["wait"] for step in steps],
            "uploaders": {e.file for step in steps[1:] for e in step if e.kind == "upload"},
        }


def weighted(loss, accumulation, schedule, on_the_gpu=True):
    """The syncs in each step of a module that weights its batches, and its weights."""
    batches = [masked.rows(4, seed, seed % 3 / 2, torch.float32) for seed in range(1, 13)]
    model = masked.Tagger(loss=masked.LOSSES[loss], schedule=schedule)
    with SimulatedGPU() as gpu:
        device = {"strategy": "gpu"} if on_the_gpu else {}
        settings = {"accumulate_grad_batches": accumulation, "callbacks": [phases := Phases(gpu)]}
        trainer(max_epochs=1, **device, **settings).fit(model, masked.Batches(batches))
        return phases.summary()["syncs"], masked.weights(model.net).cpu(), model.trained_samples()


class _Counting(OptimizerMixin, spikes.Net):
    configure_optimizers = spikes.Net.configure_optimizers

    def training_step(self, batch):
        return self.weighted(super().training_step(batch), (batch[0][:, 0] > -2).sum())


def guarded(on_the_gpu=True):
    """Bad data before the first copy, which has no optimizer state yet, and then a bad weight."""
    data = spikes.poisoned(spikes.batches(70), [10, 11])
    with SimulatedGPU() as gpu:
        callbacks = spikes.Corrupt(50), (guard := SpikeGuard()), (phases := Phases(gpu))
        device = {"strategy": "gpu"} if on_the_gpu else {}
        model = spikes.fit(data, *callbacks, module=_Counting(spikes.ADAM), **device)
        copies = [copy.state for copy in guard._policy.copies.kept.values()]
        return {
            "syncs": phases.summary()["syncs"],
            "actions": [(event.step, event.action) for event in guard.events],
            "weight": model.net[3].weight.detach().cpu(),
            "kept on": {leaf.device.type for leaf in tree_leaves(copies) if torch.is_tensor(leaf)},
        }


def fit(arguments, *, on_the_gpu=True, save_at=(), report=False):
    """Train as `layerwise fit` does."""
    drawing = recipes.run.callbacks.record.write_report if report else lambda *_, **__: None
    with (
        SimulatedGPU() as gpu,
        mock.patch.object(recipes.run.callbacks.record, "write_report", drawing),
    ):
        cli = runner_for([*arguments, *["--trainer.strategy=gpu"] * on_the_gpu])
        phases, inputs = Phases(gpu), _UnseenInputs()
        cli.trainer.callbacks += [phases, inputs, SaveAt(*save_at)]
        cli.fit()
        metrics = {name: value.item() for name, value in cli.trainer.callback_metrics.items()}
    scaler = getattr(cli.trainer.precision_plugin, "scaler", None)
    return phases.summary() | {
        "weights": {name: value.cpu() for name, value in cli.model.state_dict().items()},
        "inputs": inputs.seen,
        "metrics": metrics,
        "devices": inputs.devices,
        "scaler": scaler and scaler.state_dict(),
        "folder": Path(folder_of(cli)),
    }


def augment_together(count, copies):
    """The views, and the most values in any float tensor that is made on the way."""
    largest = 0

    class Watchful(SimulatedGPU):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            nonlocal largest
            result = super().__torch_dispatch__(func, types, args, kwargs)
            is_new = isinstance(result, torch.Tensor) and not func.is_view
            if is_new and result.is_floating_point() and "empty" not in func.__name__:
                largest = max(largest, result.numel())
            return result

    torch.manual_seed(1)
    images = torch.randint(256, (count, 3, 80, 80), dtype=torch.uint8)
    with Watchful() as gpu, mock.patch("recipes.augment.rendering._GPU_CHUNK", 8 * 3 * 80 * 80):
        view, on_gpu = Augment(blur=0.5), images.to(GPU)
        pending = [view.prepare(on_gpu, True, ModelInputs()) for _ in range(copies)]
        views, most = render_together(pending), largest
        operations = {event.operation for event in gpu.events}
        return torch.stack([view.cpu() for view in views]), most, operations


def use_own_backbone(images):
    """Where it is after each command, with the second device as the best that there is."""
    backbone = torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    )
    torch.save(backbone.state_dict(), "own.pth")
    used, left, own = set(), [], {"backbone": backbone, "image_size": 16}
    backbone.register_forward_pre_hook(lambda _, inputs: used.add(inputs[0].device.type))
    with SimulatedGPU(), ExitStack() as patches:
        use_the_gpu(patches)
        evaluate("own.pth", images, save="saved", **own)
        left.append(backbone[0].weight.device.type)
        for command in (predict, embed):
            command("saved", images, command.__name__, **own)
            left.append(backbone[0].weight.device.type)
    return used, left


def use_a_model(model, images, name, *, on_the_gpu):
    """What evaluate, predict and embed give, with that device as the best that there is."""
    with SimulatedGPU() as gpu, ExitStack() as patches:
        if on_the_gpu:
            use_the_gpu(patches)
        result = evaluate(model, images, save=name, report=name, balanced=True)
        evaluate(model, images, holdout=0.2, save=f"{name}.part")
        result["new"] = evaluate(f"{name}.part", images)["classifier_top1"]
        predict(name, images, f"{name}.csv", top_k=2)
        embed(name, images, f"{name}.npz")
    return result, count(gpu.events)["launch"]


class _UnseenInputs(Inputs):
    """Reads behind the GPU's back, so as to add no events."""

    def on_train_batch_start(self, trainer, module, batch, index):
        tensors = [*batch[0], batch[1]]
        self.devices = {tensor.device.type for tensor in [*tensors, *module.parameters()]}
        *views, labels = (getattr(tensor, "host", tensor) for tensor in tensors)
        super().on_train_batch_start(trainer, module, (views, labels), index)


def use_the_gpu(patches):
    patches.enter_context(mock.patch("recipes.downstream.devices.best_device", lambda _: GPU))
