"""Gives a data set a training, a validation and a test split, and test sets from unseen domains."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fgr_accel._core.classes import find_classes, fold_case, spelling_key
from fgr_accel.data._columns import Reading
from fgr_accel.data._images import IN_DOMAIN, Images, draw_share
from fgr_accel.data._tables import Labelled, read_labelled


@dataclass
class Splits:
    train: Images
    validation: Images
    test: Images  # like the training images
    classes: list[str]
    data: Labelled  # as it was read, for matching its classes to a checkpoint's
    unseen: dict[str, Images] = field(default_factory=dict)

    def parts(self) -> list[Images]:
        return [self.train, self.validation, self.test, *self.unseen.values()]


def load_splits(
    source: str,
    *,
    holdout: float = 0.1,
    domain_column: str | None = None,
    test_domain: str | None = None,
    train_domain: str | None = None,
    validate_in_domain: bool = False,
    whole: bool = False,
    **reading: Any,
) -> Splits:
    """`source` is a Hub id, a Parquet folder, an image folder, an official download, or `DIGITS`.

    If it has one held-out split, that is the test set. What it lacks is taken from the training split, a share
    `holdout` of each class, by a draw that does not depend on the run's seed. `test_domain` is kept out of all three,
    and so are all but `train_domain`. `validate_in_domain` replaces a validation split from other domains.
    `reading` are the fields of `Reading`.
    """
    if test_domain or train_domain:
        domain_column = domain_column or "domain"
    data = read_labelled(source, Reading(domain_column=domain_column, **reading))
    parts, classes = dict(data.parts), data.trained
    _check_classes(data)
    if whole:
        if len(parts) > 1 or test_domain is not None:
            raise ValueError(
                f"--whole is for one split and no --test-domain; {source} has {list(parts)}. Leave it out."
            )
        (images,) = parts.values()
        return Splits(replace(images), replace(images), images, classes, data)
    if "train" not in parts:
        raise ValueError(f"{source} has no labelled train split, only {sorted(parts)}.")
    if len(classes) < 2:
        raise ValueError(f"{source} has the one class {classes}. Point --data at the folder above the class folders.")
    unseen = {}
    if IN_DOMAIN in parts:
        unseen["test"], parts["test"] = parts["test"], parts.pop(IN_DOMAIN)
        if validate_in_domain:
            half = draw_share(parts["test"].labels, 0.5)
            parts["validation"], parts["test"] = parts["test"].subset(half), parts["test"].subset(~half)
    if "test" not in parts and "validation" in parts:
        parts["test"] = parts.pop("validation")
    if train_domain is not None:
        names, own = _domain_names(parts), _match(parts, train_domain, source, "--train-domain")
        others = {name: _leave_out(parts, name) for name in names if name != own}
        targets = [name for name in others if test_domain is None or spelling_key(name) == spelling_key(test_domain)]
        if not targets:
            raise ValueError(f"There is no domain to test on beside {own!r}. Choose --test-domain from {list(others)}.")
        unseen = {f"{own} → {name}": others[name] for name in targets}
    elif test_domain is not None:
        unseen = {test_domain: _leave_out(parts, _match(parts, test_domain, source, "--test-domain"))}
    for name, images in unseen.items() if test_domain or train_domain else ():
        if untrained := np.setdiff1d(images.labels, parts["train"].labels).tolist():
            raise ValueError(f"The class {classes[untrained[0]]!r} occurs only in {name}. Rename or remove it.")
    for role in ("test", "validation"):
        if role not in parts:
            held = draw_share(parts["train"].labels, holdout)
            if not held.any():
                raise ValueError(f"{source} has too few images to hold out a {role} split. Add at least 3 a class.")
            parts[role], parts["train"] = parts["train"].subset(held), parts["train"].subset(~held)
    return Splits(**parts, classes=classes, data=data, unseen=unseen)


def _check_classes(data: Labelled) -> None:
    """A new model must learn each class, and once. Only letters, and ImageNet's two cardigans, differ in case alone."""
    spelt: dict[str, str] = {}
    for name in () if data.ordered else data.trained:
        if (other := spelt.setdefault(fold_case(name), name)) != name and len(name) > 1 and name != "cardigan":
            raise ValueError(f"{name!r} and {other!r} differ only in spelling. Merge or rename them.")
    for role, part in data.parts.items():
        if (largest := part.labels.max()) >= len(data.trained):
            raise ValueError(
                f"The {role} split has the label {data.names[largest]!r}, which is not among the {len(data.trained)} "
                "classes of the training split. Add training images for it, or remove it."
            )


def _domain_names(parts: dict[str, Images]) -> list[str]:
    return sorted({str(n) for part in parts.values() if part.domains is not None for n in np.unique(part.domains)})


def _match(parts: dict[str, Images], domain: str, source: str, flag: str) -> str:
    names = _domain_names(parts)
    if (found := find_classes([domain], names)[0]) is None:
        raise ValueError(f"{source} has no one domain {domain!r}. Choose {flag} from {names[:20]}.")
    return names[found]


def _leave_out(parts: dict[str, Images], domain: str) -> Images:
    """Take `domain` out of `parts`. Returns its test images; or, if it has none, its others."""
    taken = []
    for role in ("test", "train", "validation"):
        if role in parts:
            inside = np.asarray(parts[role].domains == domain)
            taken.append(parts[role].subset(inside))
            parts[role] = parts[role].subset(~inside)
            if not len(parts[role]):
                del parts[role]
    if "train" not in parts:
        raise ValueError(f"There are no training images outside {domain!r}. Leaving a domain out takes two or more.")
    return next(images for images in taken if len(images))
