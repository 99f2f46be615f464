"""Labelled images for the recipes and commands: folders, tables, the benchmarks, their splits and batches."""

from fgr_accel._datasets._augmentation import RandomShift as RandomShift
from fgr_accel._datasets._benchmarks import BENCHMARKS as BENCHMARKS
from fgr_accel._datasets._benchmarks.civilcomments import read_civilcomments as read_civilcomments
from fgr_accel._datasets._benchmarks.mnist import colour as colour
from fgr_accel._datasets._benchmarks.poverty import FOLDS as FOLDS, read_poverty as read_poverty
from fgr_accel._datasets._catalogue import (
    find_folder as find_folder,
    locate as locate,
    write_miniature as write_miniature,
)
from fgr_accel._datasets._classes import renumber_labels as renumber_labels
from fgr_accel._datasets._corrupted import Corrupted as Corrupted
from fgr_accel._datasets._folders import plain as plain, unlabelled_images as unlabelled_images
from fgr_accel._datasets._images import IN_DOMAIN as IN_DOMAIN, Images as Images
from fgr_accel._datasets._multilabel import load_multilabel as load_multilabel
from fgr_accel._datasets._other_inputs import Inputs as Inputs
from fgr_accel._datasets._pipeline import (
    AugMixViews as AugMixViews,
    Pixels as Pixels,
    Unshifted as Unshifted,
    normalise as normalise,
)
from fgr_accel._datasets._splits import Splits as Splits, load_splits as load_splits
from fgr_accel._datasets._tables import (
    DIGITS as DIGITS,
    data_name as data_name,
    has_parquet as has_parquet,
    load_labelled as load_labelled,
    read_official as read_official,
)
