"""The model and the images that `fgr-accel calibrate --data` works on, and the checkpoint that it writes."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fgr_accel._core.arrays import two_columns
from fgr_accel._core.inference import to_model
from fgr_accel._core.models import logits_of, weights_digest
from fgr_accel.calibrators import Calibrator
from fgr_accel.calibrators._registry import CalibratorInfo
from fgr_accel.cli._calibrate_labels import require_multilabel_method
from fgr_accel.cli._images import HeldOutImages
from fgr_accel.cli._opening import base_model_of, check_out, open_checkpoint, say_written
from fgr_accel.cli._runner import Loader, Runner
from fgr_accel.hub import ImageDigests
from fgr_accel.hub._card_metrics import Evaluation
from fgr_accel.hub._pairing import pair, refuse_folded
from fgr_accel.hub._save import Contents, write_checkpoint
from fgr_accel.predictions import Predictions
from fgr_accel.reference._head import UnsupportedHeadError
from fgr_accel.reference._reference import FEWEST_FOR_REFERENCE, Reference
from fgr_accel.reference._sample import MOST_IMAGES


class Job:
    """Everything is opened and checked here, before the model runs."""

    def __init__(self, arguments: Namespace, runner: Runner, out: Path, method: CalibratorInfo | None) -> None:
        if method is not None and method.needs_domains and arguments.domain_column is None:
            raise ValueError(f"{arguments.method} needs each image's domain. Give --domain-column.")
        self.arguments, self.out, self._runner = arguments, out, runner
        self.checkpoint = open_checkpoint(arguments.source, arguments)
        if self.checkpoint.task == "multilabel":
            require_multilabel_method(arguments)
        refuse_folded(self.checkpoint.model, weights_digest(self.checkpoint.model))
        self.model = self.checkpoint.model.to(runner.device)
        if runner.processes.is_first:
            check_out(out, self.checkpoint)
        self._labelled = method is None or method.needs_labels
        options: dict[str, Any] = {"splits": ["validation"], "labelled": self._labelled, "may_have_calibrated": True}
        self.data = HeldOutImages(arguments, arguments.data, self.checkpoint, runner, **options)
        self.rows, self.progress, self.data_name = len(self.data), self.data.progress, self.data.name

    def predict(self) -> Predictions:
        """The model's logits for all the images. Every process must call this."""
        logits, _ = zip(*self.data.map(self._logits_and_features), strict=True)
        predictions: Any = Predictions(
            logits=torch.cat(logits),
            labels=self.data.images.labels,
            domains=self.data.domains,
            task=self.checkpoint.task,
            classes=self.data.class_names,
        )
        return predictions

    def unlabelled_logits(self, source: str) -> Tensor:
        """The model's logits for other images, which need no labels. Every process must call this."""
        flags = Namespace(max_images=self.arguments.max_images, image_column=self.arguments.image_column)
        data = HeldOutImages(flags, source, self.checkpoint, self._runner, labelled=False, may_have_calibrated=True)
        return torch.cat([logits for logits, _ in data.map(self._logits_and_features)])

    def loader(self, rows: range) -> Loader:
        """Batches of these images with their labels."""
        return self.data.loader(rows)

    def normalisation(self) -> tuple[Any, Any]:
        return self.data.preprocessing.mean, self.data.preprocessing.std

    def save(self, calibrator: Calibrator, evaluation: Evaluation | None) -> None:
        contents = Contents(
            self.model,
            calibrator,
            pair(self.model, calibrator),
            labels=self.data.class_names,
            preprocessing=self.data.preprocessing,
            fitted_on=f"{self.rows:,} images of {self.data_name}",
            evaluation=evaluation,
            digests=ImageDigests(trained=self.checkpoint.digests.trained, calibrated=self.data.digests[: self.rows]),
            metadata=base_model_of(self.arguments.source),
            source=self.checkpoint.folder,
            reference=self._reference(),
        )
        kept = write_checkpoint(contents, self.out, fold=self.arguments.fold, keep_replaced=True)
        say_written(self.out, kept, self.model, folded=self.arguments.fold)

    @torch.no_grad()
    def _logits_and_features(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        logits = logits_of(self.model(to_model(images, self.model)))
        return two_columns(logits.to("cpu", torch.promote_types(logits.dtype, torch.float32))), None

    def _reference(self) -> Reference | None:
        """Without a new one, the checkpoint keeps any that it had."""
        if not self._labelled or self.checkpoint.task == "multilabel":
            return None
        problem = f"it needs {FEWEST_FOR_REFERENCE} images"
        if self.rows >= FEWEST_FOR_REFERENCE:
            try:
                return Reference().fit(self.model, self.loader(range(min(self.rows, MOST_IMAGES))))
            except UnsupportedHeadError:
                problem = "it needs a model whose last layer is linear"
        print(f"\nNo reference for `fgr-accel check` was made, since {problem}.")
        return None
