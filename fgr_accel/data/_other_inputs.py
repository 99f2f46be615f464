"""The data set class for inputs that are no RGB images."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgr_accel.data._images import Images


class Inputs(torch.utils.data.Dataset[tuple[Tensor, Any]]):
    """Stands in for `Pixels`: token ids if there is a tokenizer, and else the bands of a satellite image."""

    in_memory = False

    def __init__(self, images: Images, tokenizer: Any = None) -> None:
        self.images, self.tokenizer = images, tokenizer

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        item, label = self.images.table[self.images.rows[index]], self.images.labels[index]
        if self.tokenizer is not None:
            return torch.tensor(self.tokenizer(item, truncation=True, padding="max_length")["input_ids"]), label
        try:
            with np.load(item) as stored:
                return torch.from_numpy(stored["x"]).float(), label
        except (EOFError, KeyError, OSError, ValueError) as error:
            raise ValueError(f"The image {item} cannot be read ({error}). Unpack the data set again.") from None
