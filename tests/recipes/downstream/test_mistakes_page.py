"""`evaluate --report`: its tables against scikit-learn, and its page in a browser."""

import csv
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from playwright.sync_api import sync_playwright
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from recipes.cli import main
from recipes.evaluate import evaluate
from recipes.predict import predict
from tests.images import blocks, write_classes, write_clothes, write_parts
from tests.processes import ROOT
from toolkit.errors import ExistingFile

ENCODER = ROOT / "tests/released/0.1.0/encoder"
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")


def read(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def column(rows, name):
    return np.array([float(row[name] or 0) for row in rows])


@pytest.fixture
def browse():
    """Opens a report, and at the end checks that it has fetched nothing and raised nothing."""
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    events = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or events.append(r.url))
        for kind in ("dialog", "pageerror", "console"):
            page.on(kind, lambda event: events.append(event))

        def browse(folder):
            page.goto(Path(folder, "index.html").resolve().as_uri())
            return page

        yield browse
    assert events == []


def test_the_tables_agree_with_the_saved_classifier_and_scikit_learn():
    write_clothes("d/train", 150)
    write_clothes("d/val", 150, first=150)
    main(["evaluate", str(ENCODER), "d", "--report=out", "--save=out"])
    predict("out", "d/val", "predicted.csv")
    rows = read("predicted.csv")
    truth = np.array([Path(row["path"]).parent.name for row in rows])
    guesses, sure = np.array([row["class"] for row in rows]), column(rows, "probability")

    matrix = np.zeros((10, 10), int)
    for row in read("out/confusion.csv"):
        matrix[int(row["label"][-1]), int(row["predicted"][-1])] = row["images"]
    assert np.array_equal(matrix, confusion_matrix(truth, guesses))
    precision, recall, _, count = precision_recall_fscore_support(truth, guesses, zero_division=0)
    for name, theirs in (("precision", precision), ("recall", recall), ("scored_images", count)):
        np.testing.assert_allclose(column(read("out/classes.csv"), name), theirs, atol=1e-6)
    surest = [rows[n]["path"] for n in np.argsort(-sure) if guesses[n] != truth[n]]
    assert [row["path"] for row in read("out/mistakes.csv")] == surest
    for row in read("out/coverage.csv"):
        taken = sure >= float(row["threshold"])
        assert float(row["coverage"]) == pytest.approx(taken.mean(), abs=1e-6)
        assert float(row["accuracy"]) == pytest.approx((guesses == truth)[taken].mean(), abs=1e-6)
    assert column(read("out/scores.csv"), "top1")[1] == pytest.approx(
        np.mean(guesses == truth), 1e-5
    )
    with pytest.raises(ExistingFile):
        evaluate(ENCODER, "d", report="out")


def test_wrong_labels_are_doubted_first_even_if_they_have_copies():
    write_classes("d", 40)
    wrong = ["d/green/x.png", "d/green/x again.png", "d/red/y.png"]
    Path("d/red/3.png").rename(wrong[0])
    shutil.copy(*wrong[:2])
    Path("d/blue/4.png").rename(wrong[2])
    evaluate(ENCODER, "d", report="out")
    assert {row["path"] for row in read("out/doubted.csv")[:3]} == set(wrong)
    assert {row["path"] for row in read("out/near_copies.csv")} == set(wrong[:2])


def test_a_finished_classifier_is_reported_as_it_stands_and_each_model_has_its_section(browse):
    evaluate(ENCODER, write_clothes("d", 100), save="saved")
    evaluate(["saved", ENCODER], write_clothes("new", 100, first=100), report="out")
    titles = browse("out").locator("h2").all_inner_texts()
    assert titles[:2] == ["saved, by its own classifier", f"{ENCODER}, by logistic regression"]
    own = [row for row in read("out/confusion.csv") if row["model"] == "saved"]
    assert column(own, "images").sum() == 100


def test_names_stay_text(browse):
    classes = {"a": '=1+1"><img src=x onerror=alert(1)>', "b": "<script>alert(2) {{ 7 }} & é"}
    write_parts("d/train", range(20))
    write_parts("d/val", range(15, 35))
    for folder in list(Path("d").glob("*/*")):
        for path in list(folder.iterdir()):
            path.rename(folder / os.fsdecode(b"<b onclick=x>\xff\n" + path.name.encode()))
        folder.rename(folder.with_name(classes[folder.name]))
    Path("d").rename("@d")
    evaluate(ENCODER, "@d", report="out")

    page = browse("out")
    assert set(page.locator(".matrix .row").all_text_contents()) == set(classes.values())
    assert page.locator("script, [onerror], [onclick]").count() == 0
    assert r"<b onclick=x>\udcff\npart" in page.locator(".mistakes small").first.inner_text()
    assert page.locator(".set").count() == 5
    assert page.evaluate("[...document.images].every(image => image.naturalWidth == 24)")
    for link in page.locator("a[href$='.csv']").all():
        rows = read(Path("out", link.get_attribute("href")))
        assert rows and not any(cell.startswith(("=", "@")) for r in rows for cell in r.values())
    assert read("out/mistakes.csv")[0]["path"].startswith("'@d/val/")
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 375


@pytest.mark.slow
@pytest.mark.parametrize("classes", [500, 520])
def test_a_cell_of_a_large_matrix_can_be_reached_and_read(classes, browse):
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 16), torch.nn.Flatten())
    torch.save(net.state_dict(), "net.pth")
    items = [(blocks(n), f"class {n % classes}") for n in range(2 * classes)]
    evaluate("net.pth", items, backbone=net, image_size=16, report="out", num_workers=0)
    page = browse("out")
    assert page.locator(".matrix .row").count() == 500
    assert page.locator(".classes tr").count() == classes + 1

    page.locator(".confusions a").last.click()
    for cell in (page.locator(".cell:target"), page.locator(".cell").nth(200)):
        cell.evaluate("cell => cell.scrollIntoView({block: 'end', inline: 'end'})")
        box = cell.bounding_box()
        frame = page.locator(".scrolls:has(.matrix)").bounding_box()
        x, y = box["x"] + 10, box["y"] + 10
        at = "([x, y]) => document.elementFromPoint(x, y).closest('[title]').title"
        points = [x, y], [frame["x"] + 20, y], [x, frame["y"] + 20]
        title, row, heading = (page.evaluate(at, point) for point in points)
        assert title.endswith(f" {row} taken for {heading}")
