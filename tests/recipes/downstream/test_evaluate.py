"""evaluate, against scikit-learn and scipy."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, log_loss, recall_score
from sklearn.neighbors import KNeighborsClassifier

from recipes.cli import main
from recipes.downstream.scoring.table import table
from recipes.embed import embed
from recipes.encoder import Encoder
from recipes.evaluate import evaluate
from recipes.features.logistic import PENALTIES, fit_logistic
from recipes.features.scores import interval, scores
from tests.images import folder_of, run, tiny, write_classes, write_clothes
from tests.pretrained import DINOV2, VIT
from tests.processes import ROOT
from toolkit.errors import BadValue, ExistingFile

pytestmark = [pytest.mark.usefixtures("no_report"), pytest.mark.searches_penalties]
RELEASED = ROOT / "tests/released/0.1.0/last.ckpt"


def clusters(count, width, classes, noise):
    labels = torch.arange(count) % classes
    features = torch.randn(classes, width)[labels] + noise * torch.randn(count, width)
    return features * torch.rand(width) * 10 + 5, labels


def standardised(train):
    """As the manual says: each variance is averaged with the mean one."""
    divisor = np.sqrt((train.var(0) + train.var(0).mean()) / 2 * train.shape[1])
    return lambda rows: (rows - train.mean(0)) / divisor


def sklearns(features, labels, penalty):
    scale = standardised(features)
    # With two classes, scikit-learn keeps one vector where the softmax has two of half its size.
    strength = (2 if len(set(labels)) == 2 else 1) / penalty
    model = LogisticRegression(C=strength, tol=1e-10, max_iter=10_000).fit(scale(features), labels)
    return lambda rows: model.predict_proba(scale(rows))


@pytest.mark.parametrize(("count", "width", "classes"), [(60, 200, 5), (400, 20, 4), (50, 8, 2)])
@pytest.mark.parametrize("penalty", [1.0, 1e-3])
def test_the_regression_reaches_scikit_learns_solution(count, width, classes, penalty):
    features, labels = clusters(2 * count, width, classes, noise=3)
    features[:, 0] = 7  # a dead one
    ours = fit_logistic(features[:count], labels[:count], "abcde"[:classes], penalty).classifier
    theirs = sklearns(features[:count].double().numpy(), labels[:count].numpy(), penalty)
    np.testing.assert_allclose(ours(features).softmax(1), theirs(features.numpy()), atol=1e-3)


def test_features_that_are_too_many_for_float64_give_the_same(monkeypatch):
    features, labels = clusters(2000, 64, 10, noise=3)
    exact = fit_logistic(features, labels, "0123456789")
    monkeypatch.setattr("recipes.features.logistic._MAX_DOUBLE_VALUES", 100)
    rough = fit_logistic(features, labels, "0123456789")
    ours, theirs = (fitted.classifier(features).softmax(1) for fitted in (rough, exact))
    torch.testing.assert_close(ours, theirs, atol=0.01, rtol=0)


@pytest.mark.parametrize("noise", [2, 6, 100])
def test_the_chosen_penalty_is_near_the_best_for_unseen_images(noise):
    features, labels = clusters(4200, 100, 4, noise)
    train, seen, unseen = slice(200), features.double().numpy(), slice(200, None)
    losses = {
        penalty: log_loss(
            labels[unseen], sklearns(seen[train], labels[train].numpy(), penalty)(seen[unseen])
        )
        for penalty in PENALTIES
    }
    chosen = fit_logistic(features[train], labels[train], "abcd").penalty
    assert losses[chosen] < min(losses.values()) + 0.03 < max(losses.values())


def test_a_sample_of_the_classes_chooses_a_penalty_that_suits_them_all(monkeypatch):
    features, labels = clusters(1200, 30, 60, noise=2)
    classes, losses = list(map(str, range(60))), []
    for enough in (60, 15):
        monkeypatch.setattr("recipes.features.logistic._ENOUGH_CLASSES", enough)
        classifier = fit_logistic(features[:600], labels[:600], classes).classifier
        losses.append(log_loss(labels[600:], classifier(features[600:]).softmax(1)))
    assert losses[1] < 1.1 * losses[0]


def test_one_image_of_a_class_is_enough_and_none_is_never_the_answer():
    features = torch.eye(3)
    classifier = fit_logistic(features, torch.tensor([0, 1, 3]), "abcd").classifier
    assert classifier(features).argmax(1).tolist() == [0, 1, 3]
    assert classifier(torch.randn(100, 3)).softmax(1)[:, 2].max() == 0


@pytest.mark.parametrize(("right", "count"), [(0, 10), (7, 20), (20, 20), (9000, 10_000)])
def test_the_interval_is_wilsons(right, count):
    expected = binomtest(right, count).proportion_ci(method="wilson")
    assert interval(right / count, np.arange(count)) == pytest.approx(list(expected), abs=1e-6)


def features_and_classes(folder):
    embed(RELEASED, folder, f"{folder}.npz")
    with np.load(f"{folder}.npz") as saved:
        return saved["features"].astype(float), np.array(
            [Path(p).parent.name for p in saved["paths"]]
        )


def test_every_figure_and_the_saved_classifier():
    write_clothes("d/train", 120)
    write_clothes("d/val", 150, first=120)  # with classes of unequal size
    main(["evaluate", str(RELEASED), "d", "--json=out/figures.json", "--save=saved", "--k=3"])
    result = json.loads(Path("out/figures.json").read_text())
    (bank, votes), (queries, truth) = map(features_and_classes, ("d/train", "d/val"))
    classes = np.unique(votes)
    knn = KNeighborsClassifier(3, metric="cosine", weights=lambda far: np.exp((1 - far) / 0.07))
    linear = sklearns(bank, votes, result["linear_penalty"])(queries)
    guesses = {"knn": knn.fit(bank, votes).predict(queries), "linear": classes[linear.argmax(1)]}
    for judge, guessed in guesses.items():
        recalls = dict(zip(classes, recall_score(truth, guessed, average=None), strict=True))
        assert result[f"{judge}_top1"] == pytest.approx(np.mean(guessed == truth))
        assert result[f"{judge}_balanced"] == pytest.approx(balanced_accuracy_score(truth, guessed))
        assert result[f"{judge}_per_class"] == pytest.approx(recalls)
    assert result["linear_top1"] != result["linear_balanced"]
    saved = Encoder.load("saved").classifier
    assert saved.classes == list(classes)
    np.testing.assert_allclose(saved(torch.tensor(queries).float()).softmax(1), linear, atol=2e-3)
    assert evaluate("saved", "d")["classifier_top1"] == result["linear_top1"]


def test_the_validation_labels_have_no_say_in_the_fit():
    write_clothes("d/train", 80)
    for name, first in (("one", 100), ("other", 300)):
        evaluate(RELEASED, "d/train", val_root=write_clothes(name, 40, first), save=f"{name}.out")
    one, other = (Path(f"{name}.out/model.safetensors").read_bytes() for name in ("one", "other"))
    assert one == other


@pytest.mark.parametrize(
    ("config", "key"), [("quickstart", "val/probe_top1"), ("cifar10/finetune", "val/top1")]
)
@pytest.mark.slow
def test_a_runs_own_figures_are_found_again(config, key):
    write_clothes("d", 300)
    settings = ["--model.backbone=resnet_mini", "--data.image_size=28", "--data.holdout=0.3"]
    cli = run(tiny("d", *settings, config=config))
    result, logged = (
        evaluate(folder_of(cli) / "last.ckpt", "d", holdout=0.3),
        cli.trainer.callback_metrics,
    )
    assert result["classifier_top1"] == pytest.approx(logged[key].item())
    assert result["knn_top1"] == pytest.approx(logged["val/knn_top1"].item())


def test_a_classifiers_classes_are_matched_by_name(images):
    evaluate(RELEASED, images, save="three")
    write_classes("two", 10, ["green", "red"], first_seed=200)
    assert evaluate("three", "two", holdout=0.5)["classifier_per_class"] == {"green": 1, "red": 1}


@pytest.mark.usefixtures("hub")
def test_several_models_make_one_table_and_the_best_is_saved(capsys):
    write_clothes("d", 200)
    models = [DINOV2, str(RELEASED), VIT]
    results = evaluate(models, "d", holdout=0.5, save="best")
    lines = capsys.readouterr().out.splitlines()
    assert sum(line.startswith("Model ") for line in lines) == 1
    for name, result in zip(models, results, strict=True):
        (line,) = [line for line in lines if line.startswith(name)]
        assert result["model"] == name and f"{result['knn_top1']:.1%}" in line
    best = max(result["linear_top1"] for result in results)
    assert evaluate("best", "d", holdout=0.5)["classifier_top1"] == best


def test_the_best_is_saved_when_the_models_share_one_module():
    write_clothes("d", 200)
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 32, 28), torch.nn.Flatten())
    torch.save(net.state_dict(), "good.pth")
    torch.save(
        {key: 0 * w for key, w in net.state_dict().items()} | {"0.bias": torch.ones(32)},
        "blind.pth",
    )
    good = net[0].weight.detach().clone()
    net.pretrained_cfg = {"mean": (0.5,) * 3, "std": (0.5,) * 3, "input_size": (3, 28, 28)}
    evaluate(["good.pth", "blind.pth"], "d", holdout=0.5, backbone=net, save="best")
    assert torch.equal(load_file("best/model.safetensors")["0.weight"], good)


def test_a_few_labels_in_a_csv_among_many_images():
    paths = sorted(write_classes("d", 20).rglob("*.png"))
    rows = [f"{path.relative_to('d')},{path.parent.name}\n" for path in paths[::2]]
    Path("labels.csv").write_text("image,label\n" + "".join(rows))
    result = evaluate(RELEASED, "d", labels="labels.csv")
    assert result["training_images"] == result["validation_images"] == 30
    assert result["linear_top1"] == 1


def test_what_cannot_work_is_an_error_before_any_work(images):
    with pytest.raises(BadValue, match="needs labelled images"):
        evaluate(RELEASED, images / "train/red")
    Path("figures.json").touch()
    with pytest.raises(ExistingFile):
        evaluate("nothing", images, json="figures.json")
    with pytest.raises(BadValue, match="eval_crop must be"):
        evaluate("nothing", images, eval_crop=0)


def test_the_table_escapes_only_what_cannot_be_printed():
    labels = torch.tensor([0, 1])
    result = scores("knn", labels, labels, np.arange(2), ["crème\xa0brûlée", "\x1b[2Jtwo\nlines"])
    result |= {"trained_on_known_images": True, "knn_fitted_on": "2 training images"}
    result |= {"k": [20], "knn_top5": 1.0, "training_counts": result["knn_counts"]}
    _, row = table([{"model": "one", "network": None, "image_size": 8} | result])
    assert row[-1] == r"crème\xa0brûlée 100%, \x1b[2Jtwo\nlines 100%"
