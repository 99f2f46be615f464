"""Reads the fields of a predictions file."""

import json
from typing import Any

import numpy as np

from fgr_accel._files import StrPath, check_stamp, read_tensors


def read_fields(path: StrPath) -> dict[str, Any]:
    tensors, metadata = read_tensors(path)
    fields: dict[str, Any] = dict(tensors)
    check_stamp(metadata, "predictions", path)
    if "domains" in metadata:
        fields["domains"] = np.array(json.loads(metadata["domains"]))[fields["domains"].numpy()]
    if "classes" in metadata:
        fields["classes"] = json.loads(metadata["classes"])
    return fields
