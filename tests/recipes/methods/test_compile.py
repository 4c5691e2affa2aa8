"""`model.compile`: one graph, traced once, and nothing else that differs."""

import copy
import pickle

import pytest
import torch
from lightning.pytorch import Callback

from recipes import methods
from recipes.export import export
from recipes.methods.base import info_nce as contrast
from tests.images import run, runner_for, tiny
from tests.modules import SaveAt
from tests.recipes.method_cases import METHODS, build
from tests.recipes.methods.graphs import Losses, traced_graphs
from tests.recipes.methods.test_distillation import TEACHER, distil
from tests.recipes.methods.test_methods import fit

pytestmark = pytest.mark.slow
ONE_BLOCK = {"backbone_args": {"depth": 1}}


class GraphsSoFar(Callback):
    def __init__(self, graphs):
        self.graphs, self.counts = graphs, []

    def on_train_batch_end(self, *_):
        self.counts.append(len(self.graphs))


def assert_as_without_compile(train, graphs_wanted=1):
    """`train` takes the setting and callbacks, and returns the model."""
    eager = train(False, expected := Losses())
    with traced_graphs() as graphs:
        compiled = train(True, found := Losses(), so_far := GraphsSoFar(graphs))
    assert so_far.counts[:5] == [graphs_wanted] * 5 and len(graphs) == graphs_wanted
    assert found.seen == pytest.approx(expected.seen, rel=1e-4)
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-4)
    return graphs


def five_steps(name, images, backbone="vit_mini", settings=ONE_BLOCK, **trainer):
    def train(compile, *callbacks):
        model = build(name, backbone, compile=compile, **settings)
        return fit(model, images, *callbacks, max_steps=5, limit_train_batches=3, **trainer)

    return train


@pytest.mark.parametrize("name", METHODS)
def test_each_method_is_one_graph_with_the_eager_losses(name, images):
    """The five steps cross an epoch's end and a validation, and DINO's temperature moves."""
    settings = ONE_BLOCK | ({"temperature_warmup_epochs": 2} if name == "DINO" else {})
    (graph,) = assert_as_without_compile(five_steps(name, images, settings=settings))
    outputs = [node.meta["example_value"] for node in graph.graph.output_node().args[0]]
    assert any(output.ndim == 0 for output in outputs)  # it reaches as far as the loss


def test_batch_norm_and_mixed_precision_stay_in_the_graph(images):
    train = five_steps("BYOL", images, "resnet_mini", {}, precision="bf16-mixed")
    assert_as_without_compile(train)


def test_similarities_in_blocks_stay_in_the_graph(images, monkeypatch):
    monkeypatch.setattr(contrast, "BLOCK", 24)
    assert_as_without_compile(five_steps("SimCLR", images))


@pytest.mark.parametrize("online", [False, True])
@pytest.mark.usefixtures("no_report")
def test_distillation_is_one_graph(online, images):
    def train(compile, *callbacks):
        more = f"--model.teacher={TEACHER}", f"--model.online={online}", "--data.batch_size=4"
        return run(distil(images, *more, f"--model.compile={compile}"), *callbacks).model

    assert_as_without_compile(train)


def test_with_micro_batches_the_backbone_is_compiled(images):
    train = five_steps("SimCLR", images, settings=ONE_BLOCK | {"micro_batch_size": 2})
    expected, found = Losses(), Losses()
    train(False, expected)
    with traced_graphs() as graphs:
        train(True, found, so_far := GraphsSoFar(graphs))
    assert so_far.counts[0] > 0 and so_far.counts[0] == so_far.counts[2]
    assert found.seen == pytest.approx(expected.seen, rel=1e-4)


def test_accumulation_under_a_mode_with_cuda_graphs(images):
    def train(compile, *callbacks):
        model = build("SimCLR", compile=compile and "reduce-overhead", **ONE_BLOCK)
        return fit(model, images, *callbacks, accumulate_grad_batches=2)

    assert_as_without_compile(train)


def test_checkpoints_copies_and_exports_do_not_depend_on_it(images, tmp_path):
    with traced_graphs():
        model = fit(build("BYOL", compile=True, **ONE_BLOCK), images, SaveAt(3))
    plain = methods.BYOL.load_from_checkpoint("3.ckpt", weights_only=True, compile=False)
    model.trainer = None
    for other in (plain, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
    fit(build("BYOL", **ONE_BLOCK), images, SaveAt(2), max_steps=2)
    for step in (2, 3):
        export(f"{step}.ckpt", f"export{step}")
    sizes = {(tmp_path / f"export{step}/model.safetensors").stat().st_size for step in (2, 3)}
    assert len(sizes) == 1


def test_the_mode_reaches_torch(images, monkeypatch):
    modes = []
    monkeypatch.setattr(torch, "compile", lambda loss, mode, **_: modes.append(mode) or loss)
    run(tiny(images, "--model.compile=max-autotune", "--trainer.max_steps=2"))
    assert modes == ["max-autotune"]
    assert runner_for(tiny(images, "--model.compile=true")).model.hparams.compile is True


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"compile": "fast"}, "compile is true, false or one of default"),
        ({"compile": "reduce-overhead", "micro_batch_size": 2}, "unset micro_batch_size"),
    ],
)
def test_settings_that_cannot_apply(settings, cause):
    with pytest.raises(ValueError, match=cause):
        build("SimCLR", **settings)
