import base64
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

from fgr_accel import metrics, report
from fgr_accel.metrics._table import Table
from fgr_accel.predictions import Predictions
from fgr_accel.report._plots import draw_precision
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


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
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


def test_the_page_opens_with_three_answers(tmp_path):
    logits, labels = synthetic(3000, temperature=1)
    (accurate, trusted, worst), _ = opening(tmp_path, model=Predictions(logits=logits, labels=labels))
    assert accurate.startswith(f"It is right on {metrics.accuracy(logits, labels, from_logits=True):.1%} of 3,000 rows")
    assert "can be trusted" in trusted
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
