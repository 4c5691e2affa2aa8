"""No score counts an image that training gave away, and test images select no model."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

from recipes.encoder import Encoder
from recipes.evaluate import evaluate
from recipes.export import export
from recipes.features.logistic import fit_logistic, scaling
from recipes.features.scores import interval
from recipes.fit import fit
from recipes.predict import predict
from tests.images import (
    Batches,
    blocks,
    folder_of,
    names,
    run,
    splits_of,
    tiny,
    write_clothes,
    write_parts,
)
from tests.modules import SaveAt
from tests.processes import ROOT
from toolkit.errors import BadValue
from toolkit.support.accuracy import Accuracy
from toolkit.support.neighbours import vote

pytestmark = pytest.mark.usefixtures("no_report")
ENCODER = ROOT / "tests/released/0.1.0/encoder"
QUIET = {"enable_progress_bar": False, "accelerator": "cpu"}


def supervised(root, epochs=1, model=None, **data):
    adamw = {"optimizer": {"class_path": "AdamW", "init_args": {"lr": 3e-3}}}
    own = {"class_path": "Supervised", "backbone": "resnet_mini", "optimization": adamw}
    data = {"root": root, "image_size": 16, "batch_size": 8, "views": [{}], "num_workers": 0} | data
    trainer = QUIET | {"max_epochs": epochs}
    return fit({"model": own | (model or {}), "data": data, "trainer": trainer})


def finetune(root, lr, *more):
    words = [f"--model.pretrained={ENCODER}", f"--model.optimization.optimizer.lr={lr}"]
    words += ["--model.optimization.schedule.warmup_epochs=0", "--data.num_workers=0", *more]
    return run(tiny(root, *words, config="finetune"))


def read(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.searches_penalties
def test_shots_of_parts_with_arbitrary_classes_score_chance_and_give_no_sure_classifier():
    nn = torch.nn  # with enough features to learn any labels by heart
    net = nn.Sequential(nn.Conv2d(3, 200, 16), nn.ReLU(), nn.Flatten())
    torch.save(net.state_dict(), "net.pth")
    own = {"backbone": net, "image_size": 16}
    result = evaluate("net.pth", write_parts("d", range(120), 4), holdout=0.3, save="saved", **own)
    for judge in ("knn", "linear"):
        low, high = result[f"{judge}_interval"]
        assert low < 0.5 < high < 0.85
    predict("saved", write_parts("new", range(200, 260)), "out.csv", **own)
    assert np.mean([float(row["probability"]) for row in read("out.csv")]) < 0.7


def test_the_interval_counts_a_group_once():
    expected = binomtest(7, 10).proportion_ci(method="wilson")
    assert interval(0.7, np.arange(10).repeat(4)) == pytest.approx(list(expected), abs=1e-6)


def test_the_interval_covers_the_truth_with_groups_of_any_size():
    random, covered = np.random.default_rng(0), []
    for _ in range(400):
        groups = np.arange(20).repeat(random.geometric(0.2, 20))
        low, high = interval((random.random(20) < 0.8)[groups].mean(), groups)
        covered.append(low <= 0.8 <= high)
    assert np.mean(covered) > 0.93


def test_of_a_given_split_only_equal_images_are_left_out_and_counted(capsys):
    write_parts("d/train", range(40))
    write_parts("d/val", range(100, 110))
    shutil.copy("d/train/a/part0_0.png", "d/val/a/equal.png")
    blocks(1, shot=1).resize((60, 60)).save("d/val/b/near.jpg")
    result = evaluate(ENCODER, "d")
    assert (result["training_images"], result["knn_images"]) == (40, 11)
    assert "leaves out 1 image" in capsys.readouterr().out
    assert len(run(tiny("d")).datamodule.splits.val.labelled()) == 11
    with pytest.raises(BadValue, match="leaves out 40 images"):
        evaluate(ENCODER, "d/train", val_root="d/train")


@pytest.mark.slow
def test_no_model_made_from_a_supervised_run_is_scored_on_its_training_images():
    write_parts("d", range(100))
    first = supervised("d")
    held = evaluate(first.checkpoint, "d")["knn_images"]
    export(first.checkpoint, "whole")
    export(first.checkpoint, "bare", encoder_only=True)
    tuned = finetune("d", 1e-4, "--model.pretrained=bare", "--data.holdout=0.5")
    teacher = ["--model.teacher=bare", "--model.backbone=resnet_mini", "--data.image_size=16"]
    student = run(tiny("d", *teacher, "--data.holdout=0.5", config="distil"))
    assert held == len(tuned.datamodule.splits.val) == len(student.datamodule.splits.val) < 20

    for path in Path("d").glob("*/*"):  # renamed, and in another format
        (copy := Path("copy", path.parent.name)).mkdir(parents=True, exist_ok=True)
        Image.open(path).save(copy / f"x{path.stem}.bmp")
    for model in (first.folder / "best.ckpt", "whole", "bare", folder_of(student) / "last.ckpt"):
        assert evaluate(model, "d", holdout=0.5)["knn_images"] == held
        assert evaluate(model, "copy")["knn_images"] == held
    both = evaluate([ENCODER, "whole"], write_parts("other", range(200, 220)), val_root="d")
    assert [result["knn_images"] for result in both] == [held, held]


def test_a_finished_classifier_is_scored_as_it_stands_on_all_that_is_new_to_it():
    held = evaluate(ENCODER, write_clothes("d", 150), holdout=0.1, save="saved")["linear_images"]
    write_clothes("new", 80, first=150)
    predict("saved", "new", "out.csv")
    right = [Path(row["path"]).parent.name == row["class"] for row in read("out.csv")]
    result = evaluate("saved", "new")
    assert result["classifier_images"] == 80
    assert result["classifier_top1"] == pytest.approx(np.mean(right))
    again = evaluate("saved", "d", holdout=0.5)  # its frozen features have seen no label
    assert again["classifier_images"] == held < again["knn_images"]

    for folder in Path("new").iterdir():
        for path in sorted(folder.iterdir())[1:]:
            path.unlink()
    result = evaluate("saved", "new")
    assert result["classifier_images"] == 10 and "knn_top1" not in result
    with pytest.raises(BadValue, match="too few to hold any out"):
        evaluate("saved", "new", save="again")


def test_an_export_whose_list_is_damaged_is_an_error_and_one_without_it_says_so(capsys):
    evaluate(ENCODER, write_parts("d", range(40)), save="saved")
    shutil.copytree("saved", "whole")
    (file := Path("saved/trained_on.safetensors")).write_bytes(file.read_bytes()[:-1] + b"!")
    assert "classifier_top1" not in evaluate("whole", "d")
    assert "is not scored" in capsys.readouterr().out
    with pytest.raises(BadValue, match="fails its checksum"):
        Encoder.load("saved")
    file.unlink()
    result = evaluate("saved", "d")
    assert (result["classifier_images"], result["classifier_fitted_on"]) == (40, "unknown images")


@pytest.mark.parametrize("words", [[], ["--data.labels=labels.csv"]])
def test_a_resumed_run_keeps_its_split_as_images_come(words):
    def write(parts, shots):
        paths = write_parts("d", parts, shots).glob("*/*")
        rows = [f"{path.relative_to('d')},{path.parent.name}" for path in paths]
        Path("labels.csv").write_text("\n".join(["path,label", *rows]))

    write(range(40), 1)
    words = tiny("d", "--data.holdout=0.3", "--model.probe=false", "--run_dir=run", *words)
    before = run(words).datamodule.splits
    write(range(50), 3)
    after = run([*words, "--trainer.max_epochs=2"]).datamodule.splits
    for old, new in ((before.train, after.train), (before.val, after.val)):
        shots = {name.replace("_0", f"_{shot}") for name in names(old) for shot in range(3)}
        assert shots <= set(names(new))
    assert not after.leaves_some_out
    with pytest.raises(BadValue, match=r"larger data\.holdout"):
        run([*words, "--trainer.max_epochs=3", "--data.holdout=0.5"])


def test_a_run_that_split_copies_apart_keeps_its_batches_and_stops_scoring_them():
    words = tiny(write_parts("d", range(30), 2), "--data.holdout=0.3", "--data.near_copies=false")
    leaky = run(words, whole := Batches(), SaveAt(2)).datamodule.splits
    resumed = run(["--ckpt_path=2.ckpt", "--data.near_copies=true"], rest := Batches())
    torch.testing.assert_close(rest.seen[3], whole.seen[3])
    trained = {name.partition("_")[0] for name in names(leaky.train)}
    fair = [name for name in names(leaky.val) if name.partition("_")[0] not in trained]
    assert names(resumed.datamodule.splits.val.labelled()) == fair != names(leaky.val)


def swap_labels(folder):
    kinds = sorted(Path(folder).iterdir())
    for old, new in zip(kinds, [*kinds[1:], kinds[0]], strict=True):
        old.rename(new.with_suffix(".new"))
    for kind in kinds:
        kind.with_suffix(".new").rename(kind)


@pytest.mark.slow
@pytest.mark.parametrize("data", [{"root": "d"}, {"root": "d/train", "val_root": "d/test"}])
def test_test_labels_choose_neither_the_best_checkpoint_nor_the_saved_model(data):
    write_clothes("d/train", 100)
    write_clothes("d/test", 80, first=100)
    other = supervised(write_parts("parts", range(20))).checkpoint
    kept = []
    for name in ("right", "swapped"):
        done = supervised(epochs=3, **data)
        evaluate([other, ENCODER], data["root"], val_root=data.get("val_root"), save=name)
        kept.append([Encoder.load(m).model.state_dict() for m in (done.folder / "best.ckpt", name)])
        swap_labels("d/test")
    torch.testing.assert_close(*kept, atol=0, rtol=0)
    torch.testing.assert_close(kept[0][0], Encoder.load(done.checkpoint).model.state_dict())
    with pytest.raises(BadValue, match="the test set never selects"):
        evaluate([done.checkpoint, ENCODER], "d", save="unfair")


@pytest.mark.parametrize(("split", "is_test"), [("test", True), ("val", False)])
def test_the_rows_of_a_table_given_as_val_root_say_whether_they_are_test_images(split, is_test):
    paths = write_parts("new", range(20, 30)).glob("*/*")
    rows = [f"{path},{path.parent.name},{split}" for path in paths]
    Path("new.csv").write_text("\n".join(["path,label,split", *rows]))
    splits = splits_of(write_parts("d", range(20)), val_root="new.csv")
    assert len(splits.val) == 10 and splits.val_is_test == is_test


@pytest.mark.slow
def test_a_fine_tune_is_compared_with_the_classifier_that_it_began_as(capsys, recwarn):
    write_clothes("d/train", 100)
    write_clothes("d/val", 100, first=100)
    start = evaluate(ENCODER, "d")["linear_top1"]
    unchanged = finetune("d", 1e-12, "--knn.k=1")
    assert unchanged.trainer.callback_metrics["val/top1"] == pytest.approx(start)
    assert not [one for one in recwarn if "below its start" in str(one.message)]
    with pytest.warns(UserWarning, match=rf"was {start:.1%} before it trained\. Try a lower lr"):
        harmed = finetune("d", 0.05)
    assert "best.ckpt holds the weights of step 0" in capsys.readouterr().out
    assert evaluate(folder_of(harmed) / "best.ckpt", "d")["classifier_top1"] == start


def write_rare(root, first):
    """Shirts are rare, and hard to tell from tops."""
    write_clothes(root, 700, first)
    for folder in Path(root).iterdir():
        if folder.name not in ("kind0", "kind6"):
            shutil.rmtree(folder)
    for path in sorted(Path(root, "kind6").iterdir())[12:]:
        path.unlink()


@pytest.mark.slow
def test_rare_classes_show_in_the_scores_and_balanced_weighs_them_up(capsys):
    write_rare("d/train", 0)
    write_rare("d/val", 700)
    plain, weighed = (evaluate(ENCODER, "d", balanced=balanced) for balanced in (False, True))
    counts = plain["linear_counts"]
    assert counts["kind6"] == plain["training_counts"]["kind6"] == 12
    assert plain["linear_majority"] == counts["kind0"] / sum(counts.values())
    for judge in ("knn", "linear"):
        assert weighed[f"{judge}_per_class"]["kind6"] > plain[f"{judge}_per_class"]["kind6"]

    for balanced, expected in ((False, plain), (True, weighed)):
        metrics = finetune("d", 1e-12, f"--model.balanced={balanced}").trainer.callback_metrics
        assert metrics["val/balanced"] == pytest.approx(expected["linear_balanced"])
        assert metrics["val/knn_balanced"] == pytest.approx(plain["knn_balanced"])
    low, high = weighed["linear_interval"]
    printed = capsys.readouterr().out
    assert f"always the commonest class      {plain['linear_majority']:7.2%}" in printed
    assert f"{100 * low:.1f} to {high:.1%}, balanced {weighed['linear_balanced']:.1%}" in printed


def test_a_balanced_runs_loss_counts_each_class_the_same():
    write_rare("d", 0)
    cli = finetune("d", 1e-12, "--model.balanced=true", "--trainer.max_steps=1")
    method, labels = cli.model.eval(), cli.datamodule.splits.train.labels
    images = torch.randn(len(labels), 3, 24, 24)
    each = torch.nn.functional.cross_entropy(
        method.classifier(method(images)), labels, reduction="none"
    )
    expected = (each[labels == 0].mean() + each[labels == 1].mean()) / 2
    torch.testing.assert_close(method.loss([images], labels)[0], expected)


def test_the_balanced_regression_is_scikit_learns():
    labels = torch.tensor([0] * 80 + [1] * 15 + [2] * 5)
    features = (torch.randn(3, 6)[labels] + 2 * torch.randn(100, 6)).double()
    ours = fit_logistic(features, labels, "abc", 0.1, balanced=True).classifier(features).softmax(1)
    mean, divisor = scaling(features)
    peer = LogisticRegression(C=10, class_weight="balanced", tol=1e-10, max_iter=10_000)
    rows = ((features - mean) / divisor).numpy()
    np.testing.assert_allclose(ours, peer.fit(rows, labels).predict_proba(rows), atol=1e-3)


@pytest.mark.filterwarnings("ignore:y_pred contains")
def test_balanced_accuracy_in_a_run_is_scikit_learns():
    guesses, labels = torch.randint(6, (200,)), torch.randint(-1, 4, (200,))
    (metric := Accuracy(7, balanced=True)).update(guesses, labels)
    expected = balanced_accuracy_score(labels[labels >= 0], guesses[labels >= 0])
    assert metric.compute() == pytest.approx(expected)


@pytest.mark.parametrize("temperature", [1e-30, 1e-45, 1e-300])
def test_a_tiny_temperature_lets_the_nearest_neighbour_decide(temperature):
    queries, bank = torch.randn(50, 8), torch.nn.functional.normalize(torch.randn(100, 8))
    votes = torch.randint(5, (100,))
    nearest = votes[(queries @ bank.T).argmax(dim=1)]
    assert torch.equal(vote(queries, bank, votes, 20, temperature), nearest)


def test_a_slow_regression_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr("recipes.support.progress._SECONDS", 0)
    evaluate(ENCODER, write_parts("d", range(20)))
    assert (
        "Fitting the logistic regression: iteration 2 with the penalty 1" in capsys.readouterr().out
    )


def test_predict_gives_the_likeliest_classes_in_order():
    evaluate(ENCODER, write_clothes("d", 60), save="saved")
    for count in (1, 10):
        predict("saved", "d", f"{count}.csv", top_k=count)
    for one, every in zip(read("1.csv"), read("10.csv"), strict=True):
        cells = list(every.values())
        probabilities = list(map(float, cells[2::2]))
        assert one.items() <= every.items() and len(set(cells[1::2])) == 10
        assert probabilities == sorted(probabilities, reverse=True)
        assert sum(probabilities) == pytest.approx(1, abs=1e-4)
    assert list(every)[3:5] == ["class_2", "probability_2"]
    with pytest.raises(BadValue, match="top_k must be 1 to its 10 classes"):
        predict("saved", "d", "11.csv", top_k=11)
