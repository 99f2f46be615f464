"""`fgr-accel adapt`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from fgr_accel.cli._opening import base_model_of, check_out, is_in_place, say_written
from fgr_accel.cli._prior_shift import describe_shares
from fgr_accel.cli._runner import running
from fgr_accel.cli._traffic_job import TrafficJob
from fgr_accel.deployment._adapt import adapt_and_describe
from fgr_accel.hub import ImageDigests
from fgr_accel.hub._pairing import pair
from fgr_accel.hub._save import Contents, write_checkpoint

_FOUND = {
    "unchanged": "The traffic is unchanged.",
    "class_shares": "The class shares have moved.",
    "images": "The images have changed.",
}


def run(arguments: Namespace) -> None:
    out, keep = Path(arguments.out), arguments.keep_predictions
    if keep and arguments.prior_shift:
        raise ValueError("Other class shares can change a prediction. Leave out --keep-predictions or --prior-shift.")
    keep = arguments.labelled is None if keep is None else keep
    with running(arguments) as runner:
        job = TrafficJob(arguments, runner)
        if is_in_place(out, job.checkpoint):
            raise ValueError(f"{out} is the checkpoint itself, which later traffic will need. Give another --out.")
        check_out(out, job.checkpoint)
        adapted, outcome = adapt_and_describe(
            job.model,
            job.reference,
            job.traffic,
            keep_predictions=keep,
            labelled=job.labelled_loader(),
            prior_shift=arguments.prior_shift,
        )
    print(*_describe(outcome, keep), sep="\n")
    if adapted.calibrator.kind == "prior_shift":
        print(f"It is now for these class shares: {describe_shares(adapted.calibrator.prevalence, adapted.labels)}.")

    digests, adapted_to = job.checkpoint.digests, None
    if outcome.adaptation is not None:
        digests, adapted_to = _digests(job, outcome), _adapted_to(arguments, outcome)
    contents = Contents(
        adapted.model,
        adapted.calibrator,
        pair(adapted.model, adapted.calibrator),
        labels=job.checkpoint.labels,
        preprocessing=job.checkpoint.preprocessing,
        digests=digests,
        metadata=base_model_of(arguments.checkpoint),
        source=job.checkpoint.folder,
        reference=adapted.reference or job.reference,
        adapted_to=adapted_to,
    )
    kept = write_checkpoint(contents, out, fold=arguments.fold, keep_replaced=True)
    say_written(out, kept, adapted.model, folded=arguments.fold or adapted.calibrator.kind == "folded")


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


def _digests(job: TrafficJob, outcome: Any) -> ImageDigests:
    """The labelled images count as training images if they moved the last layer."""
    before = job.checkpoint.digests
    labelled = np.zeros(0, np.int64) if job.labelled is None else job.labelled.digests
    trained = before.trained if outcome.adaptation.head is None else np.concatenate([before.trained, labelled])
    return ImageDigests(trained, np.concatenate([before.calibrated, labelled, job.traffic.digests]))


def _adapted_to(arguments: Namespace, outcome: Any) -> str:
    first = Path(arguments.traffic[0]).resolve()
    name = (first.parent if first.is_file() else first).name
    labels = f" and {outcome.labels:,} labelled ones" if outcome.labels else ""
    fitted = "temperature" if outcome.adaptation.head is None else "last layer"
    if arguments.prior_shift:
        return f"its class shares were estimated from {outcome.images:,} unlabelled images of {name}"
    return f"its {fitted} was fitted to {outcome.images:,} unlabelled images of {name}{labels}"
