"""evaluate at several k and for top-5, against scikit-learn; and on models in memory."""

import copy
import csv
import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from sklearn.metrics import top_k_accuracy_score
from sklearn.neighbors import KNeighborsClassifier
from torch import nn

from recipes.cli import main
from recipes.embed import embed
from recipes.encoder import Encoder
from recipes.evaluate import evaluate
from recipes.features.scores import places
from tests.images import folder_of, run, tiny, write_classes, write_clothes
from tests.processes import ROOT
from toolkit.errors import BadType, BadValue
from toolkit.support import neighbours

pytestmark = pytest.mark.usefixtures("no_report")
RELEASED = ROOT / "tests/released/0.1.0/last.ckpt"
KS = [10, 20, 100]


def embedded(model, folder):
    embed(model, folder, output := f"{folder}.npz", num_workers=0)
    with np.load(output) as saved:
        labels = [int(Path(path).parent.name[-1]) for path in saved["paths"]]
        return saved["features"].astype(float), np.array(labels)


def test_each_k_and_top_5_are_scikit_learns(monkeypatch, capsys):
    monkeypatch.setattr(neighbours, "QUERY_CHUNK", 64)
    monkeypatch.setattr(neighbours, "BANK_CHUNK", 90)
    write_clothes("d/train", 400)
    write_clothes("d/val", 200, first=400)
    outputs = ["--json=figures.json", "--save=saved", "--report=report", "--devices=1"]
    main(["evaluate", str(RELEASED), "d", "--k=10,20,100", *outputs])
    result, printed = json.loads(Path("figures.json").read_text()), capsys.readouterr().out
    train, (features, labels) = embedded(RELEASED, "d/train"), embedded(RELEASED, "d/val")
    for k in KS:
        knn = KNeighborsClassifier(k, metric="cosine", weights=lambda d: np.exp((1 - d) / 0.07))
        knn.fit(*train)
        top5 = top_k_accuracy_score(labels, knn.predict_proba(features), k=5)
        assert result[f"knn_k{k}_top1"] == pytest.approx(knn.score(features, labels))
        assert result[f"knn_k{k}_top5"] == pytest.approx(top5) and top5 < 1
        (line,) = [line for line in printed.splitlines() if f"kNN, k = {k} " in line]
        assert f"{top5:.1%}" in line
    assert (result["k"], result["knn_top1"]) == (KS, result["knn_k10_top1"])
    logits = Encoder.load("saved").classifier(torch.from_numpy(features))
    assert result["linear_top5"] == pytest.approx(top_k_accuracy_score(labels, logits, k=5))
    with Path("report/scores.csv").open(newline="") as file:
        top5s = {row["classified_by"]: float(row["top5"]) for row in csv.DictReader(file)}
    assert top5s["kNN, k = 100"] == pytest.approx(result["knn_k100_top5"])


def test_ties_are_ranked_as_in_scikit_learn():
    values, labels = torch.randint(3, (300, 8)).double(), torch.arange(300) % 8
    for k in (1, 3, 5):
        ours = (places(values, labels) < k).double().mean()
        assert ours == pytest.approx(top_k_accuracy_score(labels, values, k=k))


@pytest.mark.parametrize("balanced", [False, True])
def test_out_of_fold_several_k_equal_one_at_a_time(balanced):
    write_clothes("d", 150)
    together = evaluate(RELEASED, "d", k=(1, 50), balanced=balanced)
    assert together["knn_k1_top1"] != together["knn_k50_top1"]
    for k in (1, 50):
        alone = evaluate(RELEASED, "d", k=k, balanced=balanced)
        for name in ("top1", "top5", "interval", "per_class", "distinct_top1", "fitted_on"):
            assert together[f"knn_k{k}_{name}"] == alone[f"knn_{name}"]


@pytest.mark.parametrize("k", [[], [10, 0], 2.5, "10", True])
def test_k_must_be_counts(k, images):
    with pytest.raises(BadValue, match="k must be positive"):
        evaluate(RELEASED, images, k=k)


def without_the_name(result):
    return {key: value for key, value in result.items() if key != "model"}


def test_an_encoder_scores_as_its_file_does_and_with_its_own_changes():
    write_clothes("d", 100)
    encoder = Encoder.load(RELEASED)
    stored, in_memory = evaluate([RELEASED, encoder], "d", eval_crop=0.8)
    assert without_the_name(stored) == without_the_name(in_memory) and encoder.eval_crop != 0.8
    nn.init.normal_(encoder.model.conv1.weight)
    changed = evaluate(encoder, "d", eval_crop=0.8, save="saved")
    assert changed["knn_per_class"] != stored["knn_per_class"]
    assert torch.equal(Encoder.load("saved").model.conv1.weight, encoder.model.conv1.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_module_scores_as_its_weights_file_does_and_is_left_as_it_was(dtype):
    write_clothes("d", 100)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(), nn.AdaptiveAvgPool2d(2)
    net = nn.Sequential(*layers, nn.Flatten())
    torch.save(net.state_dict(), "net.pth")
    expected = evaluate("net.pth", "d", backbone=copy.deepcopy(net), image_size=16)
    before = copy.deepcopy(net.to(dtype).state_dict())
    first, second = evaluate([net, net], "d", image_size=16)
    assert without_the_name(first) == without_the_name(expected)
    assert (first["model"], second["model"]) == ("Sequential", "Sequential 2")
    assert without_the_name(evaluate(net, "d", image_size=16)) == without_the_name(expected)
    assert all(layer.training for layer in net.modules())
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def test_a_timm_module_brings_its_preprocessing(images):
    model = timm.create_model("test_vit", num_classes=0)
    evaluate(model, images, save="saved")
    saved, config = Encoder.load("saved", model), model.pretrained_cfg
    assert (saved.inputs.mean, saved.image_size) == (config["mean"], config["input_size"][-1])


@pytest.mark.parametrize(
    ("words", "network"),
    [(["--model=Supervised", "--data.views.copies=1"], None), (["--model=BYOL"], "teacher")],
)
def test_a_method_scores_as_its_checkpoint_does(words, network):
    write_clothes("d", 120)
    cli = run(tiny("d", *words))
    write_clothes("d", 40, first=120)
    results = evaluate([folder_of(cli) / "last.ckpt", cli.model], "d", network=network)
    assert without_the_name(results[0]) == without_the_name(results[1])
    alone = evaluate(cli.model, "d", network=network)  # which must know what it was trained on
    assert without_the_name(alone) == without_the_name(results[0])


def test_what_cannot_apply_to_a_model_in_memory_is_an_error():
    data, net = write_classes("d", 4), nn.Flatten()
    with pytest.raises(BadValue, match="unset backbone"):
        evaluate(net, data, backbone="resnet18")
    with pytest.raises(BadValue, match="unset network"):
        evaluate(net, data, network="teacher")
    with pytest.raises(BadType, match="a name, a path, a module or an Encoder"):
        evaluate(torch.flatten, data)
