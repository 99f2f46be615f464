"""A kernel calibration error as a penalty."""

from torch import Tensor, nn

from fgr_accel.losses._inputs import checked, top_label


class MMCEPenalty(nn.Module):
    """Maximum mean calibration error (Kumar et al., ICML 2018). Add a multiple of it to a main loss.

    It is the root of Σ_ij v_i v_j exp(−|c_i − c_j| / 0.4), where c is the confidence and v is (correctness − c) / N.
    A soft target counts as its most probable class.

    Args:
        weighted: divide v by the count of right or of wrong rows in place of N, so that the two groups have an equal
            say. The penalty is then 0 if either is empty. The authors' code and the FGR code each compute another
            quantity under this name, so their multiples do not carry over.
        ignore_index: rows with this label are left out.
    """

    def __init__(self, *, weighted: bool = False, ignore_index: int = -100) -> None:
        super().__init__()
        self.weighted, self.ignore_index = weighted, ignore_index

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        """Compute the penalty of a batch. Time and memory grow as N².

        Args:
            logits: logits [N, K], or one column that scores class 1.
            target: class indices [N], or probabilities [N, K] as mixup makes them.

        Returns:
            A scalar in float32, or in float64 for float64 input.
        """
        logits, target, weight = checked(logits, target, self.ignore_index)
        confidence, correct = top_label(logits, target)
        rows, right = weight.sum(), (weight * correct).sum()
        group = right * correct + (rows - right) * (1 - correct) if self.weighted else rows
        residual = weight * (correct - confidence) / group.clamp_min(1)
        kernel = (-(confidence[:, None] - confidence).abs() / 0.4).exp()
        # Not a matrix product, which autocast would run in half precision.
        penalty = ((residual[:, None] * residual * kernel).sum().clamp_min(0) + 1e-10).sqrt()
        return penalty * (right * (rows - right) > 0) if self.weighted else penalty
