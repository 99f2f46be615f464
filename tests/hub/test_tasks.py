"""Checkpoints of risks, of several labels, and of text."""

import pytest
import torch
import transformers

from fgr_accel import Calibrated, load_calibrated, save_calibrated
from fgr_accel.calibrators import PlattScaling, PriorShift, TemperatureScaling
from fgr_accel.hub import load_checkpoint
from fgr_accel.predictions import Predictions, collect
from tests.helpers import risks
from tests.hub.models import NAMES, PHOTO, fitted, make

LOGITS, LABELS = risks(500, 3)
TEXTS = ["good film", "a bad bad film"]


def scores_of(answers, names):
    return torch.tensor([next(entry["score"] for entry in answers if entry["label"] == name) for name in names])


@pytest.mark.parametrize("host", ["timm", "transformers"])
@pytest.mark.parametrize("fold", [False, True])
def test_several_labels_are_saved_loaded_and_served(host, fold, tmp_path):
    model, preprocessing = make(host)
    calibrator = PlattScaling("multilabel").fit(LOGITS, LABELS)
    logits, labels = risks(500, 3, seed=1)
    evaluation = Predictions(logits=logits, labels=labels, classes=NAMES, task="multilabel")
    save_calibrated(model, calibrator, tmp_path, fold=fold, preprocessing=preprocessing, evaluation=evaluation)
    loaded = load_calibrated(tmp_path)
    images = loaded.transform(PHOTO)[None]
    expected = Calibrated(model, calibrator)(images).exp().detach()
    assert torch.allclose(loaded(images).exp(), expected, atol=1e-5)
    assert load_checkpoint(tmp_path).task == collect(loaded.model, [images]).task == "multilabel"
    assert "over-predicted" in (tmp_path / "README.md").read_text(encoding="utf-8")
    if fold:
        answers = transformers.pipeline("image-classification", str(tmp_path))(PHOTO)
        assert torch.allclose(scores_of(answers, NAMES), expected[0], atol=1e-5)
    else:
        with pytest.raises(ValueError, match="multi-label model"):
            Calibrated(loaded.model, fitted())


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("make_calibrator", [PlattScaling, lambda: PriorShift(0.01)])
def test_a_risk_folds(outputs, make_calibrator, tmp_path):
    model, preprocessing = make("timm", outputs)
    calibrator, images = make_calibrator().fit(LOGITS[:, 0], LABELS[:, 0]), torch.randn(4, 3, 16, 16)
    save_calibrated(model, calibrator, tmp_path, fold=True, preprocessing=preprocessing)
    assert torch.allclose(load_calibrated(tmp_path)(images), calibrator(model(images)), atol=1e-5)


def text_model():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "a"]
    tokenizer = transformers.DistilBertTokenizer(vocab={word: index for index, word in enumerate(words)})
    sizes = {"dim": 8, "n_layers": 1, "n_heads": 1, "hidden_dim": 8}
    config = transformers.DistilBertConfig(vocab_size=len(words), num_labels=3, initializer_range=0.5, **sizes)
    return transformers.DistilBertForSequenceClassification(config).eval(), tokenizer


def test_collect_gives_a_model_the_tensors_that_it_takes():
    model, tokenizer = text_model()
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    predictions = collect(model, [{**inputs, "label": torch.tensor([0, 2]), "idx": torch.arange(2), "text": TEXTS}])
    assert torch.equal(predictions.logits, model(**inputs).logits)
    assert predictions.labels.tolist() == [0, 2]
    assert torch.equal(collect(model, [inputs]).logits, predictions.logits)


@pytest.mark.parametrize("fold", [False, True])
def test_a_text_model_is_saved_with_its_tokenizer(fold, tmp_path):
    (model, tokenizer), calibrator = text_model(), fitted()
    with pytest.raises(ValueError, match="tokenizer="):
        save_calibrated(model, calibrator, tmp_path / "a")
    save_calibrated(model, calibrator, tmp_path / "a", fold=fold, labels=NAMES, tokenizer=tokenizer)
    expected = calibrator(model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits).exp().detach()
    loaded = load_calibrated(tmp_path / "a")
    assert torch.allclose(
        loaded(**loaded.tokenizer(TEXTS, padding=True, return_tensors="pt")).exp(), expected, atol=1e-5
    )
    assert "pipeline_tag: text-classification" in (tmp_path / "a" / "README.md").read_text(encoding="utf-8")
    if fold:
        answers = transformers.pipeline("text-classification", str(tmp_path / "a"))(TEXTS, top_k=None)
        assert torch.allclose(scores_of(answers[1], NAMES), expected[1], atol=1e-5)
    else:  # the tokenizer is found where the model came from
        save_calibrated(loaded.model, fitted(TemperatureScaling), tmp_path / "b")
        assert load_calibrated(tmp_path / "b").tokenizer(TEXTS) == tokenizer(TEXTS)
