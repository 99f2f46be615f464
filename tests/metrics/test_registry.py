"""A record in the registry is all that a metric needs to appear everywhere."""

import numpy as np
import pytest

from fgr_accel import metrics, report
from fgr_accel.cli import main
from fgr_accel.metrics import _statistics
from fgr_accel.metrics._registry import METRICS, MetricInfo, Streaming, recorded_metrics
from fgr_accel.metrics._table import Table
from fgr_accel.predictions import Predictions
from tests.helpers import ROOT, synthetic

LOGITS, LABELS = synthetic(200)
SAMPLE = Predictions(logits=LOGITS, labels=LABELS, domains=["a", "b"] * 100)


@pytest.mark.usefixtures("unrendered")
def test_a_new_record_reaches_every_reader(monkeypatch, tmp_path, capsys):
    info = MetricInfo(
        name="sharpness",
        title="Sharpness",
        meaning="The mean confidence.",
        compute=lambda table: float(table.confidence.mean()),
        better="higher",
        interval=lambda table: _statistics.mean(table.confidence),
        streaming=Streaming.mean(lambda table: table.confidence),
        recorded="at_end",
        shown_in=("intervals", "domains"),
    )
    monkeypatch.setitem(METRICS, info.name, info)
    confidence = LOGITS.softmax(1).amax(1).numpy()
    accumulator = metrics.Accumulator(from_logits=True)
    for rows in (slice(50), slice(50, None)):
        accumulator.update(LOGITS[rows], LABELS[rows])
    value, low, high = metrics.interval(SAMPLE, "sharpness")
    values = [metrics.measure(SAMPLE)["sharpness"], accumulator.compute()["sharpness"], value]
    assert values == pytest.approx([confidence.mean()] * 3)
    assert high - low == pytest.approx(2 * 1.96 * confidence.std() / np.sqrt(200), rel=0.15)
    worst = min(confidence[::2].mean(), confidence[1::2].mean())
    assert metrics.measure_domains(SAMPLE)["worst"]["sharpness"] == pytest.approx(worst)
    assert metrics.list_metrics("sharp*") == ["sharpness"]
    assert set(recorded_metrics(final=True)) - set(recorded_metrics(final=False)) >= {"sharpness"}
    SAMPLE.save(tmp_path / "p.safetensors")
    assert main(["measure", str(tmp_path / "p.safetensors"), "--against", str(tmp_path / "p.safetensors")]) == 0
    assert capsys.readouterr().out.count("Sharpness") == 3  # the list, the domains and the differences
    report.write_report({"model": SAMPLE}, tmp_path / "r.html")
    assert "The mean confidence. Better: higher." in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("name", metrics.list_metrics())
def test_each_record_is_true(name):
    info, table = METRICS[name], Table.of(SAMPLE)
    value = info.compute(table)
    assert info.bounds[0] <= value <= info.bounds[1]
    if info.interval is not None:
        assert info.interval(table).value == pytest.approx(value)
    if info.streaming is not None:
        assert info.streaming.value(2 * info.streaming.sums(table), 2 * len(table)) == pytest.approx(value)
    top = Predictions(confidences=table.confidence, predictions=table.prediction, labels=LABELS)
    if info.needs_all_scores:
        with pytest.raises(ValueError, match="every class's score"):
            metrics.measure(top, names=[name])
    else:
        assert metrics.measure(top, names=[name]) == {"rows": 200, name: value}
    assert f"`{name}`" in (ROOT / "docs" / "metrics.md").read_text()


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(ValueError, match="Did you mean 'brier'"):
        metrics.measure(SAMPLE, names=["Briar"])


@pytest.mark.usefixtures("unrendered")
def test_the_scores_are_read_once_a_file(monkeypatch, tmp_path):
    build, calls = Table.of_scores, []
    monkeypatch.setattr(Table, "of_scores", lambda *arguments: calls.append(1) or build(*arguments))
    models = {name: Predictions(logits=LOGITS * scale, labels=LABELS) for name, scale in (("a", 1), ("b", 2))}
    report.write_report(models, tmp_path / "r.html")
    assert len(calls) == 2
