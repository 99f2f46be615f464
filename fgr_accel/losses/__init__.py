"""Differentiable objectives. Each is an `nn.Module` that maps (logits, target) to a scalar.

The penalties over domains take each sample's domain as well.

Logits are [N, K], or one column that scores class 1. A target is class indices [N], where −100 marks a sample to
ignore, or probabilities [N, K] as mixup makes them. Half-precision logits are raised to float32.

Each follows its original definition. The FGR code's FLSD-53, weighted MMCE and BSCE-GRA are other formulas.

Domains are a tensor of whole numbers, or a list of numbers or names. Finding a batch's domains waits for the device.
"""

from fgr_accel.losses._penalties import CLOvE, DeepCORAL, IRMv1, MMCEPenalty
from fgr_accel.losses._per_sample import BrierLoss, BSCEGRALoss, DualFocalLoss, FLSD53Loss, FocalLoss, MaxEntLoss
from fgr_accel.losses._soft_ece import SoftECE

__all__ = [
    "BSCEGRALoss",
    "BrierLoss",
    "CLOvE",
    "DeepCORAL",
    "DualFocalLoss",
    "FLSD53Loss",
    "FocalLoss",
    "IRMv1",
    "MMCEPenalty",
    "MaxEntLoss",
    "SoftECE",
]
