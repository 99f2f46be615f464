"""What `fgr-accel check` and `fgr-accel adapt` both open: a checkpoint, its reference, traffic and a few labels."""

from argparse import Namespace

from fgr_accel.cli._files import Traffic
from fgr_accel.cli._images import HeldOutImages
from fgr_accel.cli._opening import open_served
from fgr_accel.cli._runner import Loader, Runner
from fgr_accel.deployment import Reference
from fgr_accel.reference._head import Head
from fgr_accel.reference._sample import MOST_IMAGES


class TrafficJob:
    """Everything is opened and checked here. The model runs only if a reference must be made."""

    def __init__(self, arguments: Namespace, runner: Runner) -> None:
        self.checkpoint, self.model = open_served(arguments.checkpoint, arguments, runner)
        Head(self.model.model)  # it refuses a model without a linear last layer
        if arguments.reference_data is None and self.model.reference is None:
            raise ValueError(
                f"{arguments.checkpoint} has no reference to compare traffic with. Give --reference-data with labelled "
                "images of the kind that it was made for, or store one with `fgr-accel calibrate --data`."
            )
        trained = self.checkpoint.digests.trained
        self.traffic = Traffic(arguments.traffic, arguments.max_images, self.model.transform, trained, runner)

        flags = Namespace(json=getattr(arguments, "json", False), max_images=MOST_IMAGES)
        self.labelled = None
        if arguments.labelled is not None:
            self.labelled = HeldOutImages(flags, arguments.labelled, self.checkpoint, runner, may_have_calibrated=True)
        self.reference = self.model.reference
        if arguments.reference_data is not None:
            data = HeldOutImages(
                flags,
                arguments.reference_data,
                self.checkpoint,
                runner,
                splits=("validation", "test"),
                may_have_calibrated=True,
            )
            self.reference = Reference().fit(self.model, data.loader())

    def labelled_loader(self) -> Loader | None:
        return None if self.labelled is None else self.labelled.loader()
