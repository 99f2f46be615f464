"""Other libraries' calibrators. Each function fits one on probabilities and returns its `predict_proba`."""

import numpy as np
from probmetrics import calibrators
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression


class PassThrough(ClassifierMixin, BaseEstimator):
    def fit(self, probs, labels):
        self.classes_ = np.arange(probs.shape[1])
        return self

    def predict_proba(self, probs):
        return probs

    def predict(self, probs):
        return probs.argmax(1)


def from_scikit_learn(name, probs, labels):
    if name == "matrix":
        model = LogisticRegression(C=np.inf, tol=1e-8, max_iter=3000).fit(np.log(probs), labels)
        return lambda new: model.predict_proba(np.log(new))
    rows = np.arange(len(labels))
    frozen = FrozenEstimator(PassThrough().fit(probs, labels))
    return CalibratedClassifierCV(frozen, method=name, cv=[(rows, rows)]).fit(probs, labels).predict_proba


def from_probmetrics(name, probs, labels):
    calibrator = {
        "temperature": calibrators.TemperatureScalingCalibrator,
        "ensemble_temperature": lambda: calibrators.ETSCalibrator(loss="ce"),
        "vector": calibrators.VectorScalingCalibrator,
        "structured_vector": calibrators.SVSCalibrator,
        "structured_matrix": calibrators.SMSCalibrator,
    }[name]()
    calibrator.fit(probs, labels)
    return calibrator.predict_proba
