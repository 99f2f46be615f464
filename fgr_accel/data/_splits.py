"""Gives a data set a training, a validation and a test split, and test sets from unseen domains."""

from dataclasses import dataclass, field, replace

import numpy as np

from fgr_accel.data._folders import plain
from fgr_accel.data._images import IN_DOMAIN, Images, draw_share
from fgr_accel.data._tables import load_labelled


@dataclass
class Splits:
    train: Images
    validation: Images
    test: Images  # like the training images
    classes: list[str]
    unseen: dict[str, Images] = field(default_factory=dict)

    def parts(self) -> list[Images]:
        return [self.train, self.validation, self.test, *self.unseen.values()]


def load_splits(
    source: str,
    *,
    image_column: str | None = None,
    label_column: str | None = None,
    holdout: float = 0.1,
    domain_column: str | None = None,
    test_domain: str | None = None,
    whole: bool = False,
) -> Splits:
    """`source` is a Hub id, a Parquet folder, an image folder, an official download, or `DIGITS`.

    If it has one held-out split, that is the test set. What it lacks is taken from the training split, a share
    `holdout` of each class, by a draw that does not depend on the run's seed. `test_domain` is kept out of all three.
    """
    if test_domain is not None:
        domain_column = domain_column or "domain"
    parts, classes = load_labelled(source, image_column, label_column, domain_column)
    if whole:
        if len(parts) > 1 or test_domain is not None:
            raise ValueError(
                f"--whole is for one split and no --test-domain; {source} has {list(parts)}. Leave it out."
            )
        (images,) = parts.values()
        return Splits(replace(images), replace(images), images, classes)
    if "train" not in parts:
        raise ValueError(f"{source} has no labelled train split, only {sorted(parts)}.")
    if len(classes) < 2:
        raise ValueError(f"{source} has the one class {classes}. Point --data at the folder above the class folders.")
    unseen = {}
    if IN_DOMAIN in parts:
        unseen["test"], parts["test"] = parts["test"], parts.pop(IN_DOMAIN)
    if "test" not in parts and "validation" in parts:
        parts["test"] = parts.pop("validation")
    if test_domain is not None:
        unseen = {test_domain: _leave_out(parts, test_domain, source)}
        if untrained := np.setdiff1d(unseen[test_domain].labels, parts["train"].labels).tolist():
            raise ValueError(f"The class {classes[untrained[0]]!r} occurs only in {test_domain}. Rename or remove it.")
    for role in ("test", "validation"):
        if role not in parts:
            held = draw_share(parts["train"].labels, holdout)
            if not held.any():
                raise ValueError(f"{source} has too few images to hold out a {role} split. Add at least 3 a class.")
            parts[role], parts["train"] = parts["train"].subset(held), parts["train"].subset(~held)
    return Splits(**parts, classes=classes, unseen=unseen)


def _leave_out(parts: dict[str, Images], domain: str, source: str) -> Images:
    """Take `domain` out of `parts`. Returns its test images; or, if it has none, its others."""
    names = sorted({str(n) for part in parts.values() if part.domains is not None for n in np.unique(part.domains)})
    matches = [name for name in names if name == domain] or [name for name in names if plain(name) == plain(domain)]
    if len(matches) != 1:
        raise ValueError(f"{source} has no one domain {domain!r}. Choose --test-domain from {names[:20]}.")
    taken = []
    for role in ("test", "train", "validation"):
        if role in parts:
            inside = np.asarray(parts[role].domains == matches[0])
            taken.append(parts[role].subset(inside))
            parts[role] = parts[role].subset(~inside)
            if not len(parts[role]):
                del parts[role]
    if "train" not in parts:
        raise ValueError(f"{source} has no training images outside {domain!r}. Leaving a domain out takes two or more.")
    return next(images for images in taken if len(images))
