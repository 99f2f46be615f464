"""What the tasks of classification share: their objectives, calibration and scoring."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from fgr_accel._core.classes import trusting_labels
from fgr_accel.calibrators._registry import calibrator_info
from fgr_accel.experiments._batches import predict
from fgr_accel.experiments._methods import Method
from fgr_accel.experiments._objectives import Objective
from fgr_accel.experiments._post_hoc import Fitter
from fgr_accel.experiments._scoring import UNCALIBRATED, is_at_chance, score_test_sets, summarise
from fgr_accel.experiments._task import CLEAN, Scores, Task, TestSet


class ClassificationTask(Task):
    def objective(self, method: Method, gamma: float | None) -> Objective:
        counts = torch.from_numpy(np.bincount(self.train.images.labels, minlength=len(self.classes)))
        return method.make_objective(self.config.method_args, gamma, counts)

    def validate(self, model: nn.Module) -> dict[str, float]:
        predictions = predict(self, model, TestSet("validation", self.validation))
        return summarise(predictions, self.validation.images.groups, macro_f1=self.records_macro_f1)

    def describe_validation(self, metrics: Mapping[str, float]) -> str:
        return (
            f"validation accuracy {metrics['accuracy']:.1%}, ECE {metrics['ece']:.1%}, "
            f"confidence - accuracy {metrics['overconfidence']:+.1%}"
        )

    def calibrate(self, model: nn.Module, seed: int) -> dict[str, Any]:
        fitter, config = Fitter(self, model, seed), self.config
        always = dict.fromkeys(["temperature", config.calibrator])
        with warnings.catch_warnings(), trusting_labels():
            if (fitter.validation.logits.argmax(1) == fitter.validation.labels).all():  # as is usual on easy data
                self.say("Every validation image is classified correctly, so the calibration is only a rough guess.")
                warnings.filterwarnings("ignore", "Every calibration sample")
            fitted = {name: fitter.fit(calibrator_info(name)) for name in always}
            return fitted | fitter.fit_all(name for name in config.compare if name not in fitted)

    def score(self, model: nn.Module, calibrators: Mapping[str, Any], seed: int) -> Scores:
        fitter, own = Fitter(self, model, seed), self.config.calibrator
        if missing := {"temperature", own} - set(calibrators):
            raise ValueError(
                f"The calibrators lack {min(missing)!r}. Add to the result of calibrate(); remove nothing."
            )
        results = score_test_sets(fitter, calibrators, [own, *self.config.compare], keep=[UNCALIBRATED, own])
        metrics = {
            "temperature": calibrators["temperature"].temperature,
            "corruptions": self.corruptions,
            "test": results.metrics.pop(UNCALIBRATED),
            "test_after_temperature": results.metrics.pop("temperature"),
            "unfamiliarity": results.unfamiliarity or None,
            "post_hoc": results.metrics,
            "intervals": results.intervals,
        }
        test, calibrated = results.predictions[UNCALIBRATED], results.predictions[own]
        metrics["at_chance"] = is_at_chance(fitter.validation, test[test.domains == CLEAN])
        return Scores(metrics, {"validation": fitter.validation, "test": test, "calibrated": calibrated})
