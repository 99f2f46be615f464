import base64
import io
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

from fgr_accel import metrics, report
from fgr_accel.metrics._table import Table
from fgr_accel.predictions import Predictions
from fgr_accel.report._findings import judge
from fgr_accel.report._plots import draw_precision
from fgr_accel.report._summary import measure_text
from tests.helpers import synthetic

LOGITS, LABELS = synthetic()
DOMAINS = np.repeat(["clean", "fog/1", "snow/1", "fog/2"], 150)
SAMPLE = Predictions(logits=LOGITS, labels=LABELS, domains=DOMAINS)
PLOTS = [report.plot_reliability, report.plot_confidence, report.plot_severity, report.plot_worst_classes]


@pytest.mark.parametrize("plot", PLOTS)
def test_plots_return_the_axes_that_they_draw_on(plot):
    ax = Figure().subplots()
    assert plot(SAMPLE, ax=ax) is ax
    assert ax.has_data()


def test_plots_show_the_numbers():
    top = Predictions(confidences=[0.9] * 20 + [0.5] * 20, predictions=[0] * 20 + [1] * 20, labels=[0, 1] * 20)
    axes = Figure().subplots(4)
    assert report.plot_reliability(top, ax=axes[0]).lines[1].get_xydata() == pytest.approx(
        np.array([[0.5, 0.5], [0.9, 0.5]])
    )
    assert [bar.get_height() for bar in report.plot_confidence(top, ax=axes[1], bins=3).patches] == [0, 0.5, 0.5]
    assert report.plot_worst_classes(top, ax=axes[2]).get_yticklabels()[0].get_text() == "class 0 (20)"
    errors = [metrics.ece(z, y, from_logits=True) for z, y in zip(LOGITS.split(150), LABELS.split(150), strict=True)]
    expected = [errors[0], np.mean(errors[1:3]), errors[3]]
    assert report.plot_severity(SAMPLE, ax=axes[3]).lines[0].get_ydata() == pytest.approx(expected)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text, self.sources = set(), "", []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *dict(attributes)}
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_names_stay_text(tmp_path, monkeypatch):
    monkeypatch.setattr("fgr_accel.report._page._MOST_DOMAINS_IN_FULL", 2)
    name = '"><script>$\\x$</script>'
    hostile = Predictions(
        logits=LOGITS / 2,
        labels=LABELS,
        domains=np.where(DOMAINS == "clean", name, DOMAINS),
        classes=[name, "猫", *"abc"],
    )
    top = Predictions(confidences=[1.0], predictions=[0], labels=[0])
    report.write_report({"first": SAMPLE, name: hostile, "top": top}, tmp_path / "r.html")
    page = Page((tmp_path / "r.html").read_text())
    assert not {"script", "link"} & page.tags
    assert page.text.count(name) >= 4
    assert f"{metrics.ece(LOGITS[150:300], LABELS[150:300], from_logits=True):.2%}" in page.text
    assert f"{metrics.ece(LOGITS, LABELS, from_logits=True):.2%}" not in page.text  # domains are not pooled
    assert re.search(r"NLL\s*-0\.\d+.*lower", page.text)
    drawings = [
        base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"), validate=True) for source in page.sources
    ]
    texts = [element.text or "" for drawing in drawings for element in ElementTree.fromstring(drawing).iter()]
    assert len(drawings) > 7
    assert any(text.startswith(name) for text in texts)


def opening(tmp_path, **models):
    report.write_report(models, tmp_path / "r.html")
    text = (tmp_path / "r.html").read_text()
    return re.findall(r"<p>(.*?)</p>", text)[:3], text


@pytest.mark.usefixtures("unrendered")
def test_the_page_opens_with_three_answers(tmp_path):
    logits, labels = synthetic(3000, temperature=1)
    (accurate, trusted, worst), _ = opening(tmp_path, model=Predictions(logits=logits, labels=labels))
    assert accurate.startswith(
        f"It is right on {metrics.accuracy(logits, labels, from_logits=True):.1%} of 3,000 samples"
    )
    assert "is calibrated" in trusted
    assert worst.startswith("No predicted class stands out")

    biased = Predictions(logits=logits + 4 * torch.eye(5)[2], labels=labels, classes=list("abcde"))
    (_, trusted, worst), text = opening(tmp_path, model=biased, other=biased[:100])
    assert trusted.startswith("Its confidence is too high")
    assert worst.startswith("It is worst when it predicts c:")
    assert "cannot be paired" in text

    logits[:1000] *= 3
    by_site = Predictions(logits=logits, labels=labels, domains=["far"] * 1000 + ["near"] * 2000)
    (_, trusted, worst), _ = opening(tmp_path, model=by_site)
    assert "in 1 of the 2 domains" in trusted
    assert worst.startswith("It is worst on far")


def test_precision_against_coverage():
    top = Predictions(confidences=[0.9] * 20 + [0.5] * 20, predictions=[0] * 40, labels=[0] * 30 + [1] * 10)
    ax = draw_precision(Table.of(top), Figure().subplots(), None, None)
    assert ax.lines[0].get_xydata().tolist() == [[0.5, 1], [1, 0.75]]


@pytest.mark.parametrize("task", ["multiclass", "binary"])
def test_no_model_is_vouched_for_if_its_interval_shows_over_confidence(task):
    vouched = significant = 0
    for seed in range(24):
        random = np.random.default_rng(seed)
        margin = 2 * random.normal(size=500)
        labels = random.random(500) < 1 / (1 + np.exp(-margin))
        predictions = Predictions(logits=(1 + seed % 2 * 0.3) * margin, labels=labels, task=task)
        vouches = "is calibrated" in judge(Table.of(predictions)).sentence
        too_high = metrics.interval(predictions, "overconfidence").low > 0
        assert not (vouches and too_high)
        vouched, significant = vouched + (vouches and seed % 2 == 0), significant + too_high
    assert vouched >= 9  # of the 12 that are calibrated
    assert significant >= 3


@pytest.mark.parametrize("task", ["multiclass", "binary", "multilabel"])
def test_a_calibrated_guess_is_not_vouched_for(task):
    labels = np.random.default_rng(0).random((3000, 2)) < 0.3
    if task == "multilabel":
        guess = Predictions(probs=np.full((3000, 2), 0.3), labels=labels, task=task)
    else:
        guess = Predictions(probs=[[0.7, 0.3]] * 3000, labels=labels[:, 0], task=task)
    assert "chance" in judge(Table.of(guess)).sentence


def test_measure_does_not_vouch_for_domains_whose_errors_cancel():
    labels = ([0] * 6 + [1] * 4) * 100 + [0] * 1000
    swap = np.arange(2000) // 10 % 2
    pooled = Predictions(confidences=[0.8] * 2000, predictions=swap, labels=labels ^ swap)
    assert "is calibrated" in measure_text(pooled)
    pooled.domains = np.repeat(["far", "near"], 1000)
    assert "is calibrated" not in measure_text(pooled)


@pytest.mark.usefixtures("unrendered")
def test_the_most_confident_mistakes_are_shown_as_pictures(tmp_path):
    confidences, labels = [0.99, 0.6, 0.999, 0.9, 0.8], [-100, 1, 0, 1, 1]
    names = {"classes": ["cat", "<dog>"], "row_names": [f"{row}.png" for row in range(5)]}
    predictions = Predictions(confidences=confidences, predictions=[0] * 5, labels=labels, **names)
    for row in range(4):  # the last file is missing
        Image.new("L", (400, 200), 50 * row).save(tmp_path / f"{row}.png")
    models = {"a": predictions, "b": predictions[::-1]}
    headline = report.write_report(models, tmp_path / "r.html", images=lambda row: tmp_path / f"{row}.png")
    assert headline.startswith("a:\n  It is right on 25.0% of 4 samples")
    page = Page((tmp_path / "r.html").read_text())
    assert (
        re.findall(r"Said cat, ([\d.]+)%Label: <dog>(\d)", page.text)
        == [("90.00", "3"), ("80.00", "4"), ("60.00", "1")] * 2
    )
    pictures = [Image.open(io.BytesIO(base64.b64decode(s.partition(",")[2]))) for s in page.sources if "jpeg" in s[:20]]
    assert [(picture.size, picture.getpixel((0, 0))[0]) for picture in pictures] == [
        ((128, 64), 150),
        ((128, 64), 50),
    ] * 2
