"""Score a trained model on clean and shifted test images.

  python recipes/eval_shift.py RUN/ce-seed0  --data cifar10 --data-root data/      with CIFAR-10-C, if it is there
  python recipes/eval_shift.py me/my-model --data photos/ --shifts fog snow
  python recipes/eval_shift.py my-model/ --data pacs --test-domain sketch

The default is the data's unseen domain, or else all 15 corruptions at 5 severities.
"""

import sys
import warnings

from fgr_accel.experiments import evaluate_checkpoint

if __name__ == "__main__":
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        evaluate_checkpoint(description=__doc__)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
