"""The methods on DataModules and loaders that are not ours."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, default_collate

from recipes import methods
from recipes.cli import main
from recipes.embed import embed
from recipes.encoder import Encoder
from recipes.export import export
from recipes.fit import fit
from tests.modules import Record, SaveAt, trainer
from tests.optimizer_cases import assert_same
from tests.pipelines import MEAN, NORMALISE, STD, Colours, Pipeline
from tests.processes import last_json, on_two_ranks
from tests.recipes.method_cases import build
from tests.recipes.methods import own_data_runs, own_data_shares
from tests.reference.knn import knn_accuracy
from toolkit import EvaluationSampler, Optimization, Refusal
from toolkit.callbacks import KNNMonitor

SHORT = {"max_steps": 2, "accelerator": "cpu", "enable_progress_bar": False}
pytestmark = pytest.mark.filterwarnings("ignore:this run goes on without")


def assert_scored(name, is_exact, metrics):
    own = "val/top1" if name == "Supervised" else "val/probe_top1"
    assert is_exact and metrics["val/knn_top1"] > 0.6 and 0 <= metrics[own] <= 1


def test_the_cases_cover_every_method():
    assert own_data_runs.CASES.keys() == set(methods.__all__) - {"Method", "TeacherMethod"}


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("name", own_data_runs.CASES)
def test_every_method_trains_resumes_and_is_scored(name):
    assert_scored(name, *own_data_runs.train_and_resume(name, 1))


@pytest.mark.slow
def test_so_it_does_on_two_ranks():
    results = last_json(on_two_ranks(own_data_runs.__file__))
    assert results.keys() == own_data_runs.CASES.keys()
    for name, result in results.items():
        assert_scored(name, *result)


@pytest.mark.slow
def test_an_image_that_the_sampler_repeats_counts_once():
    validated, tested, expected = np.transpose(last_json(on_two_ranks(own_data_shares.__file__)))
    assert validated == pytest.approx(expected) and tested == pytest.approx(expected)


FORMS = {
    "views alone": lambda views, labels: views,
    "in a row": lambda views, labels: (*views, labels),
    "lightly's": lambda views, labels: (views, labels, ["a.png"] * len(labels)),
    "a dict": lambda views, labels: {"views": views, "label": labels},
    "soft labels": lambda views, labels: (views, torch.eye(3)[labels]),
}


def trained(form=lambda *batch: batch, **settings):
    model = build("SimCLR", "resnet_mini", **settings)
    loader = DataLoader(Colours(16, 2), 8, True, collate_fn=lambda x: form(*default_collate(x)))
    trainer(max_epochs=2).fit(model, loader, DataLoader(Colours(6, seed=1), 8))
    return model


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_batch_gives_the_same_backbone(form):
    model = trained(FORMS[form])
    assert_same(model.backbone.state_dict().values(), trained().backbone.state_dict().values())
    assert model.classes == ([] if form in ("views alone", "soft labels") else ["0", "1", "2"])


def test_looking_at_the_data_changes_no_batch_of_plain_lightnings():
    class Note(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            seen.extend(batch[0])

    def loader():
        return DataLoader(Colours(16, 2), 8, True, generator=torch.Generator().manual_seed(3))

    model, seen = build("SimCLR", "resnet_mini"), []
    torch.manual_seed(5)
    runner = trainer(max_epochs=1, num_sanity_val_steps=0, callbacks=[Note()])
    runner.fit(model, loader(), DataLoader(Colours(6), 8))
    torch.manual_seed(5)
    assert_same(seen, [view for views, _ in loader() for view in views])


class Stream(IterableDataset):
    """It can be read only once."""

    def __init__(self):
        self.items = iter([Colours(16, 2)[index] for index in range(16)])

    def __iter__(self):
        return self.items


@pytest.mark.usefixtures("no_report")
def test_a_stream_loses_no_batch_and_gets_the_probe(capsys):
    loaders = DataLoader(Stream(), 8), DataLoader(Colours(6), 8)
    model = {"optimization": {"schedule": None}}
    run = fit("quickstart", model=model, data=loaders, trainer=SHORT | {"max_epochs": 1})
    assert torch.load(run.checkpoint)["global_step"] == 2 and "val/probe_top1" in run.metrics
    assert "no kNN, which needs" in capsys.readouterr().out
    assert Encoder.load(run.checkpoint).image_size == 16
    with pytest.raises(Refusal, match="classes of a stream cannot be counted"):
        trainer().fit(build("Supervised"), DataLoader(Stream(), 8))


def test_the_knn_monitor_takes_the_first_view_or_the_data_modules_bank():
    class WithBank(Pipeline):
        def bank_dataloader(self):
            return DataLoader(bank, 8)

    bank, model = Colours(30, seed=2), build("SimCLR", "resnet_mini")
    bank.labels = torch.randint(3, (30,))
    (runner := trainer(max_steps=4, callbacks=[KNNMonitor(k=3)])).fit(model, WithBank())
    sides = [default_collate(list(one)) for one in (bank, Colours(12, seed=1))]
    with torch.no_grad():
        rows = [x for images, labels in sides for x in (model.eval()(images), labels)]
    assert runner.callback_metrics["val/knn_top1"] == pytest.approx(knn_accuracy(*rows, 3, 0.07))
    (runner := trainer(max_steps=4, callbacks=[KNNMonitor(k=3)])).fit(model, Pipeline())
    assert runner.callback_metrics["val/knn_top1"] == 1


def test_the_classes_come_from_the_data_and_the_channels_from_its_views():
    class Grey(Colours):
        classes = ("red", "green", "blue")

        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image[:1], label

    model = build("Supervised", "resnet_mini", mean=0.5, std=0.2)
    trainer(max_steps=1).fit(model, DataLoader(Grey(9), 3))
    assert model.classes == list(Grey.classes) and model.inputs.mean == (0.5,)
    assert not model.labels_learnt.backbone.is_complete  # so `evaluate` cannot call any image new


def test_balanced_and_the_solved_classifier_see_only_the_samplers_images():
    model = build("Supervised", "resnet_mini", balanced=True, solve_classifier=True)
    loader = DataLoader(Colours(30), 2, sampler=SubsetRandomSampler([0, 3, 6, 9, 1, 4, 2, 5]))
    trainer(max_steps=1).fit(model, loader, DataLoader(Colours(6, seed=1), 6))
    assert model.class_weights.tolist() == pytest.approx([8 / 12, 8 / 6, 8 / 6])


@pytest.mark.parametrize("given", ["to the method", "to the command"])
def test_a_checkpoint_embeds_and_exports_once_its_normalisation_is_given(given):
    numbers, data = {"mean": MEAN, "std": STD}, Colours(3)
    early, late = (numbers, {}) if given == "to the method" else ({}, numbers)
    model = build("SimCLR", "resnet_mini", image_size=None, **early)
    trainer(max_steps=2, callbacks=[SaveAt(2)]).fit(model, Pipeline())
    Path("d").mkdir()
    for number, pixels in enumerate(data.pixels):
        Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(f"d/{number}.png")
    for call in (lambda: embed("2.ckpt", "d", "no.npz"), lambda: export("2.ckpt", "no")):
        if late:
            with pytest.raises(Refusal, match=r"could not see.* mean and std"):
                call()
    embed("2.ckpt", "d", "direct.npz", **late)
    export("2.ckpt", "exported", **late)
    embed("exported", "d", "exported.npz")
    expected = model.eval()(NORMALISE(data.pixels)).detach()
    for name in ("direct", "exported"):
        np.testing.assert_allclose(np.load(f"{name}.npz")["features"], expected, atol=1e-5)
    assert json.loads(Path("exported/config.json").read_text())["mean"] == MEAN


def test_a_pretrained_models_normalisation_is_not_taken_for_the_loaders():
    model = build("SimCLR", None, pretrained=own_data_runs.START)
    assert model.inputs.mean
    trainer(max_steps=1).fit(model, Pipeline())
    assert model.inputs.mean == model.inputs.std == ()


def test_a_class_in_a_config_takes_none_of_image_datas_settings_and_resumes(capsys):
    words = ["fit", "--config=quickstart", "--data=tests.pipelines.Pipeline", "--run_dir=run"]
    words += ["--data.size=12", "--trainer.enable_progress_bar=false"]
    main([*words, "--trainer.max_steps=2"])
    assert "kNN top-1, trained" in capsys.readouterr().out
    assert "Pipeline: 3 classes" in Path("run/report.html").read_text()
    main([*words, "--trainer.max_steps=5"])
    stored = torch.load("run/last.ckpt")
    assert (stored["global_step"], stored["epoch"], stored["encoder"]["image_size"]) == (5, 1, 12)
    main(["test", "--config=run/config.yaml", "--run_dir=run"])
    assert "test/probe_top1" in capsys.readouterr().out


@pytest.mark.usefixtures("no_report")
def test_a_run_on_an_object_asks_for_it_again():
    run = fit("quickstart", data=DataLoader(Colours(16, 2), 8), trainer=SHORT)
    assert "val/effective_rank" in run.metrics and "val/knn_top1" not in run.metrics
    with pytest.raises(Refusal, match="give it to `fit` again"):
        fit(ckpt_path=run.checkpoint, trainer={"max_steps": 3})


@pytest.mark.parametrize(
    ("model", "data", "cause"),
    [
        ({"class_path": "BYOL"}, Pipeline(views=3), "BYOL takes 2 views, but Pipeline makes 3"),
        ({}, DataLoader(Colours(8).pixels, 4), "a view is torch.uint8"),
        ({}, Colours(8), r'Give a Dataset as data=\{"root"'),
        ({"mean": 0.5}, Pipeline(), "given together"),
        ({"class_path": "Distillation", "teacher": own_data_runs.START}, Pipeline(), "model.mean"),
    ],
    ids=range(5),
)
@pytest.mark.usefixtures("no_report")
def test_mistakes_are_named(model, data, cause):
    with pytest.raises(Refusal, match=cause):
        fit("quickstart", model=model, data=data, trainer=SHORT)


def test_datasets_that_number_their_classes_differently_are_an_error():
    train, val = Colours(8, 2), Colours(8)
    train.classes, val.classes = ["a", "b", "c"], ["a", "c", "d"]
    with pytest.raises(Refusal, match="list different `classes`"):
        trainer().fit(build("SimCLR"), DataLoader(train, 4), DataLoader(val, 4))


def test_the_probe_keeps_its_lr_where_an_epoch_is_too_short_for_a_step():
    model = build("SimCLR", probe_lr=0.1)
    model.optimization = Optimization(partial(torch.optim.SGD, lr=1), lr_scaling="linear")
    rows = [([torch.rand(3, 32, 32)] * 2, index % 2) for index in range(8)]
    validation = DataLoader(rows, 4, sampler=EvaluationSampler(rows))
    runner = trainer(max_epochs=1, accumulate_grad_batches=16, callbacks=[record := Record()])
    runner.fit(model, DataLoader(rows, 4), validation)
    assert [record.rows[0][0], record.rows[0][-1]] == pytest.approx([8 / 256, 0.1])
