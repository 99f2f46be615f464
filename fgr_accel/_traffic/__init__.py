"""The statistics behind `check` and `adapt`. They work on the features that enter a model's last layer."""

from fgr_accel._traffic._change import (
    Change as Change,
    ChangeKind as ChangeKind,
    find_change as find_change,
    is_other_traffic as is_other_traffic,
)
from fgr_accel._traffic._estimate import class_probabilities as class_probabilities
from fgr_accel._traffic._head import Head as Head, Linear as Linear, UnsupportedHeadError as UnsupportedHeadError
from fgr_accel._traffic._reference import (
    FEWEST_FOR_REFERENCE as FEWEST_FOR_REFERENCE,
    Reference as Reference,
    reference_of as reference_of,
)
from fgr_accel._traffic._refit import Adaptation as Adaptation, adapt_head as adapt_head
from fgr_accel._traffic._sample import (
    MOST_IMAGES as MOST_IMAGES,
    Observer as Observer,
    Sample as Sample,
    observe as observe,
    split_calibrated as split_calibrated,
)
