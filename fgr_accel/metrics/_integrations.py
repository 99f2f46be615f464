"""The metrics as transformers and `evaluate` take them."""

from pathlib import Path
from typing import Any, Literal

import numpy as np

from fgr_accel.metrics._measure import measure
from fgr_accel.predictions import Predictions


def compute_metrics(prediction: Any) -> dict[str, float]:
    """`measure` for a transformers classifier: `Trainer(..., compute_metrics=compute_metrics)`.

    Args:
        prediction: the Trainer's `EvalPrediction`: logits [N, K], or a tuple that starts with them, and labels [N].
            Labels [N, K] mean a multi-label task, as they do to transformers.

    Returns:
        The result of `measure`. The Trainer puts `eval_` before each key.
    """
    outputs, labels = prediction[0], prediction[1]
    logits = outputs[0] if isinstance(outputs, tuple) else outputs
    several = np.ndim(labels) == 2 and np.shape(labels)[1] > 1
    return measure(Predictions(logits=logits, labels=labels, task="multilabel" if several else "multiclass"))


def module_path(name: Literal["ece", "ace", "tpcr"]) -> str:
    """Where an `evaluate` module lies in this package: `evaluate.load(module_path("ece"))` needs no network.

    Args:
        name: "ece", "ace" or "tpcr".

    Returns:
        The path of the module's Python file.
    """
    if name not in ("ece", "ace", "tpcr"):
        raise ValueError(f'The evaluate modules are "ece", "ace" and "tpcr", not {name!r}.')
    return str(Path(__file__).parent / "spaces" / name / f"{name}.py")
