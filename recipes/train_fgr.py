"""Train any timm model with FGR; print accuracy and calibration on clean and shifted test images.

  accelerate launch recipes/train_fgr.py                       built-in digits, no download
  accelerate launch recipes/train_fgr.py --config recipes/configs/cifar10_small.yaml
  accelerate launch recipes/train_fgr.py --data photos/ --model resnet18 --pretrained
  accelerate launch recipes/train_fgr.py --data photos/ --checkpoint RUN/ce-seed0/checkpoint

Run the same command again to resume.
"""

import sys
import warnings

from fgr_accel.experiments import parse_config, run_experiment

if __name__ == "__main__":
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        run_experiment(parse_config(description=__doc__))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
