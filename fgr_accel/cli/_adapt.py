"""`fgr-accel adapt`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from fgr_accel.cli._inputs import check_out, open_traffic, save_and_say
from fgr_accel.deployment._adapt import adapt_and_describe
from fgr_accel.hub import ImageDigests
from fgr_accel.workflow._fitting import describe_prevalence

_FOUND = {
    "unchanged": "The traffic is unchanged.",
    "class_shares": "The class shares have moved.",
    "images": "The images have changed.",
}


def run_adapt(arguments: Namespace) -> None:
    out, keep = Path(arguments.out), arguments.keep_predictions
    if keep and arguments.prior_shift:
        raise ValueError("Other class shares can change a prediction. Leave out --keep-predictions or --prior-shift.")
    keep = arguments.labelled is None if keep is None else keep
    model, reference, traffic, labelled = open_traffic(arguments)
    check_out(out, model)
    options = {"keep_predictions": keep, "labelled": labelled, "prior_shift": arguments.prior_shift}
    adapted, outcome = adapt_and_describe(model, reference, traffic, **options)
    lines = _describe(outcome, keep)
    if adapted.calibrator.kind == "prior_shift":
        lines.append(
            f"It is now for this prevalence: {describe_prevalence(adapted.calibrator.prevalence, adapted.labels)}."
        )
    adapted.reference = adapted.reference or reference
    if outcome.adaptation is None:
        print(*lines, sep="\n")
    else:
        adapted.digests = _digests(model.digests, traffic, labelled, outcome)
        adapted._describe(summary="\n".join(lines), adapted_to=_adapted_to(arguments, outcome))
    save_and_say(adapted, out, arguments, arguments.fold)


def _describe(outcome: Any, keep: bool) -> list[str]:
    lines, fitted = [_FOUND[outcome.kind]], outcome.adaptation
    if fitted is None:
        return [f"{lines[0]} The checkpoint is copied as it is."]
    lines.append(f"The mean confidence goes from {outcome.confidence_before:.0%} to {outcome.confidence_after:.0%}.")
    how = f"On the {outcome.labels:,} labelled images" if outcome.labels else "By an estimate that can err high"
    if fitted.head is not None:
        checked = ", each scored by a fit without it" if outcome.labels else ""
        lines.append(
            f"The last layer was fitted again, which changes {outcome.changed_predictions:.0%} of the predictions."
        )
        lines.append(
            f"{how}{checked}, the accuracy goes from {fitted.accuracy_before:.0%} to {fitted.accuracy_after:.0%}."
        )
        return lines
    lines.append(f"{how}, the accuracy is {fitted.accuracy_before:.0%}.")
    if not keep:
        lines.append("The predictions stay, since nothing showed that another last layer would do better.")
    elif outcome.kind != "unchanged":
        lines.append("The predictions stay. To raise the accuracy too, give --no-keep-predictions or --labelled.")
    return lines


def _digests(before: ImageDigests, traffic: Any, labelled: Any, outcome: Any) -> ImageDigests:
    """The labelled images count as training images if they moved the last layer."""
    labelled = np.zeros(0, np.int64) if labelled is None else labelled.digests
    trained = before.trained if outcome.adaptation.head is None else np.concatenate([before.trained, labelled])
    return ImageDigests(trained, np.concatenate([before.calibrated, labelled, traffic.digests]))


def _adapted_to(arguments: Namespace, outcome: Any) -> str:
    first = Path(arguments.traffic[0]).resolve()
    name = (first.parent if first.is_file() else first).name
    labels = f" and {outcome.labels:,} labelled ones" if outcome.labels else ""
    fitted = "temperature" if outcome.adaptation.head is None else "last layer"
    if arguments.prior_shift:
        return f"its class shares were estimated from {outcome.images:,} unlabelled images of {name}"
    return f"its {fitted} was fitted to {outcome.images:,} unlabelled images of {name}{labels}"
