"""Train any timm or transformers model with FGR; print accuracy and calibration on clean and shifted test images.

  python recipes/train_fgr.py                                  built-in digits, no download
  python recipes/train_fgr.py --config recipes/configs/cifar10_fast.yaml
  python recipes/train_fgr.py --data photos/                   a pretrained ResNet-18
  python recipes/train_fgr.py --data photos/ --model facebook/dinov2-small
  python recipes/train_fgr.py --data photos/ --checkpoint RUN/ce-seed0/checkpoint

Run the same command again to resume. For several GPUs, write `accelerate launch` in place of `python`.
"""

import sys
import warnings

from fgr_accel.experiments import parse_config


def main() -> None:
    config = parse_config(description=__doc__)
    from fgr_accel.experiments import Experiment  # only now, so that --help need not wait for torch

    # Load the data and the model, refuse bad settings, and claim the run folder.
    with Experiment(config) as experiment:
        for method, seed in experiment.unfinished():
            # Train, going on from any stored epoch. The module is `trained.model`.
            trained = experiment.train(method, seed)

            # Fit calibrators on the validation split. Add your own to this dict to have it scored too.
            calibrators = experiment.calibrate(trained)

            # Score the model, as it is and calibrated, on the clean and the shifted test images.
            scores = experiment.score(trained, calibrators)

            # Write the predictions, the metrics, and the calibrated checkpoint with its card.
            experiment.save(trained, calibrators, scores)

        experiment.report()


if __name__ == "__main__":
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
