"""Limits and choices that both the library and the commands' help state. Importing this costs nothing."""

from typing import Literal

Augment = Literal["none", "crop", "crop_flip", "alternating_flip", "resized_crop"]
MOST_IMAGES = 4000  # of traffic that are looked at: the search for neighbours grows with its square
MOST_WORKERS = 8  # threads that decode images, by default
# The kinds of `RandomPerturbation` that damage an image. Its others change the style.
CORRUPTING_KINDS = ("warp", "patches", "low_pass", "colour", "gain", "noise", "blocks", "posterise")
