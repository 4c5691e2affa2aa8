"""Without a split, evaluate scores every label out of fold, and its rows say what they are."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier

from recipes.cli import main
from recipes.encoder import Encoder
from recipes.evaluate import evaluate
from recipes.features.logistic import folds
from tests.images import blocks, write_classes, write_clothes, write_parts
from tests.recipes.downstream.test_evaluate import RELEASED, features_and_classes, sklearns
from toolkit.errors import BadValue


def memorising_net():
    """With enough features to learn any labels by heart."""
    nn = torch.nn
    net = nn.Sequential(nn.Conv2d(3, 200, 16), nn.ReLU(), nn.Flatten())
    torch.save(net.state_dict(), "net.pth")
    return {"backbone": net, "image_size": 16, "num_workers": 0}


def table_of(output):
    """The cells of each printed row."""
    lines = output.splitlines()
    start = next(n for n, line in enumerate(lines) if line.startswith("Model "))
    return [[cell.strip() for cell in line.split("  ") if cell] for line in lines[start + 1 :]]


def test_the_figures_are_scikit_learns_on_the_same_folds_and_the_saved_fit_has_every_label():
    write_clothes("d", 160)
    result = evaluate(RELEASED, "d", k=3, near_copies=False, save="saved")
    features, truth = features_and_classes("d")
    classes, labels = np.unique(truth, return_inverse=True)
    knn = KNeighborsClassifier(3, metric="cosine", weights=lambda far: np.exp((1 - far) / 0.07))
    guesses = {"knn": np.full(160, -1), "linear": np.full(160, -1)}
    for held in (mask.numpy() for mask in folds(torch.from_numpy(labels))):
        rest = features[~held], labels[~held]
        guesses["knn"][held] = knn.fit(*rest).predict(features[held])
        linear = sklearns(*rest, result["linear_penalty"])
        guesses["linear"][held] = linear(features[held]).argmax(1)
    for judge, guessed in guesses.items():
        assert guessed.min() >= 0 and result[f"{judge}_images"] == 160
        assert result[f"{judge}_top1"] == pytest.approx(np.mean(guessed == labels))
    assert result["folds"] == 5 and result["training_images"] == 160

    saved = Encoder.load("saved").classifier
    whole = sklearns(features, labels, result["linear_penalty"])(features)
    np.testing.assert_allclose(saved(torch.tensor(features).float()).softmax(1), whole, atol=2e-3)
    assert saved.classes == list(classes) and len(saved.trained_on.digests) == 160


@pytest.mark.parametrize(("parts", "shots"), [(100, 4), (20, 200)])
@pytest.mark.searches_penalties
def test_shots_with_arbitrary_labels_score_chance(parts, shots):
    own, root = memorising_net(), write_parts("d", range(parts), shots)
    result = evaluate("net.pth", root, **own)
    for judge in ("knn", "linear"):
        low, high = result[f"{judge}_interval"]
        assert low < 0.5 < high < 0.9 and result[f"{judge}_images"] == parts * shots
    assert evaluate("net.pth", root, near_copies=False, **own)["knn_top1"] > 0.9


def test_a_stated_group_is_in_one_fold():
    """The shots of a part are not searched for, so only its name keeps them together."""
    paths = sorted(write_parts("d", range(60), 4).glob("*/*"))
    rows = [f"{path},{path.parent.name},{path.stem.partition('_')[0]}" for path in paths]
    Path("t.csv").write_text("\n".join(["path,label,part", *rows]))
    own = memorising_net() | {"near_copies": False}
    low, high = evaluate("net.pth", "t.csv", group_column="part", **own)["knn_interval"]
    assert low < 0.5 < high < evaluate("net.pth", "t.csv", **own)["knn_top1"]


def test_a_class_with_one_image_only_trains():
    write_classes("d", 6, ["red", "green"])
    write_classes("d", 1, ["blue"])
    result = evaluate(RELEASED, "d")
    assert result["linear_counts"] == {"blue": 0, "green": 6, "red": 6}
    assert result["training_counts"]["blue"] == 1


def test_a_given_split_is_scored_whole_with_a_second_figure_without_look_alikes(capsys):
    """Six of the 16 validation images are other shots of training parts, which kNN gets right."""
    write_parts("d/train", range(40))
    write_parts("d/val", range(100, 110))
    own = memorising_net() | {"k": 1}
    distinct = evaluate("net.pth", "d", **own)["knn_top1"]
    for part in range(6):
        blocks(part, shot=1).save(f"d/val/{'ab'[part % 2]}/again{part}.png")
    capsys.readouterr()
    result = evaluate("net.pth", "d", **own)
    assert (result["knn_images"], result["knn_distinct_images"]) == (16, 10)
    assert result["knn_top1"] == pytest.approx((10 * distinct + 6) / 16)
    assert result["knn_distinct_top1"] == pytest.approx(distinct)
    assert f"{distinct:.1%} of 10" in table_of(capsys.readouterr().out)[0]
    assert "knn_distinct_top1" not in evaluate("net.pth", "d", near_copies=False, **own)


def test_a_split_of_only_look_alikes_keeps_its_score():
    write_parts("d/train", range(12), 10)
    for part in range(12):
        (folder := Path("d/val", "ab"[part % 2])).mkdir(parents=True, exist_ok=True)
        blocks(part, shot=50).save(folder / f"{part}.png")
    main(["evaluate", str(RELEASED), "d", "--json=out.json"])
    result = json.loads(Path("out.json").read_text())
    assert (result["linear_images"], result["linear_distinct_images"]) == (12, 0)
    assert result["linear_distinct_top1"] is None


def test_a_models_own_classifier_comes_first_and_each_row_says_what_was_fitted(capsys):
    current = Path(__file__).parents[2] / "released/format-3/encoder"
    evaluate(current, write_clothes("d", 100), save="saved")
    write_clothes("new", 80, first=100)
    capsys.readouterr()
    evaluate("saved", "new")
    assert [row[-10:-7] for row in table_of(capsys.readouterr().out)] == [
        ["its own classifier", "100 earlier images", "80"],
        ["kNN", "the other folds", "80"],
        ["logistic regression", "the other folds", "80"],
    ]
    evaluate(["saved", RELEASED.with_name("encoder")], "d", val_root="new")
    rows = table_of(capsys.readouterr().out)
    assert rows[0][0] == "saved" and rows[1][:2] == ["kNN", "100 training images"]
    assert rows[3][0].endswith("(trained on unknown images)")


def test_a_classifier_is_scored_on_the_classes_that_it_knows(images, capsys):
    evaluate(RELEASED, images, save="three")
    write_classes("d", 10, ["green", "red", "pink\x1b"], first_seed=200)
    result = evaluate("three", "d")
    assert result["classifier_per_class"] == {"green": 1, "red": 1}
    assert (result["classifier_images"], result["classifier_lacks"]) == (20, {"pink\x1b": 10})
    assert r"lacks pink\x1b: 10 images not scored" in capsys.readouterr().out


@pytest.mark.parametrize(("shared", "is_scored"), [(["red"], False), (["red", "green"], True)])
def test_a_classifier_for_another_task_gets_no_row(images, shared, is_scored):
    evaluate(RELEASED, images, save="three")
    write_classes("d", 3, [*shared, *"abcd"], first_seed=200)
    assert ("classifier_top1" in evaluate("three", "d")) == is_scored


def test_no_score_is_an_error(images):
    """One image of each class is too few for a fold, and the classifier has learnt them."""
    evaluate(RELEASED, images, save="three")
    with pytest.raises(BadValue, match="needs labelled images to fit and others to score"):
        evaluate("three", write_classes("d", 1), json="out.json")
    assert not Path("out.json").exists()
    with pytest.raises(BadValue, match="others to score"):  # for the one without a classifier
        evaluate(["three", RELEASED], write_classes("new", 1, first_seed=300))
