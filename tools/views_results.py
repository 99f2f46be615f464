"""The tables and pictures about `RandomPerturbation`. Each draws on several files in results/."""

from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image

from fgr_accel import RandomPerturbation
from fgr_accel._core.files import read_json
from fgr_accel._core.text import markdown_table

RESULTS = Path(__file__).parent.parent / "results"
UNLIKE = ["impulse_noise", "glass_blur", "zoom_blur", "snow", "frost", "pixelate"]
NOISE_AND_BLUR = [
    "gaussian_noise",
    "shot_noise",
    "impulse_noise",
    "defocus_blur",
    "glass_blur",
    "motion_blur",
    "zoom_blur",
]
CE, WIDE = "Cross-entropy", "`fgr_wide`"
# Each row of a table: its title, its file and its method.
FAST = [
    (CE, "cifar10_fast", "ce"),
    (WIDE, "cifar10_fast", "fgr_wide"),
    ("… without the projection", "cifar10_fast_baselines", "views_only"),
    ("… without `noise` and `low_pass`", "cifar10_fast_fewer_kinds", "fgr_wide"),
    ("The paper's FGR, γ = 5", "cifar10_fast_baselines", "fgr"),
    ("AugMix", "cifar10_fast_baselines", "augmix"),
]
LONG = [("`fgr_wide+label_smoothing`", "cifar10_long", "fgr_wide+label_smoothing")]
FULL = [(CE, 1, "cifar10_fast_full_ce"), (WIDE, 2, "cifar10_fast_full_wide")]  # with the seed of each
PACS = [
    (CE, "pacs_photo_plain", "ce"),
    ("The two lines, without the kinds of style", "pacs_photo_plain", "fgr_wide"),
    ("The two lines, head first (the default)", "pacs_photo", "fgr_wide"),
]


def run_lines(title: str, seed: int, calibrators: dict[str, dict]) -> list[dict]:
    return [
        {"title": title, "seed": seed, "calibrator": calibrator, "images": test_set.split("/")[0]}
        | {"test_set": test_set}
        | {name: 100 * metrics[name] for name in ("accuracy", "ece")}
        for calibrator, test_sets in calibrators.items()
        for test_set, metrics in test_sets.items()
    ]


def scores(rows: list[tuple[str, str, str]]) -> pd.DataFrame:
    """One line for each row of the table, seed, calibrator and test set, in percent."""
    lines = []
    for title, file, method in rows:
        for run in read_json(RESULTS / f"{file}.json", "results")["runs"]:
            if run["method"] != method:
                continue
            calibrators = {"none": run["test"], "temperature": run["test_after_temperature"], **run["post_hoc"]}
            lines += run_lines(title, run["seed"], calibrators)
    return pd.DataFrame(lines)


def column(frame: pd.DataFrame, metric: str, images: list[str] | None, calibrator: str = "none") -> pd.Series:
    """The mean over the test sets, and then the mean ± standard deviation over seeds. None means all corruptions."""
    chosen = ~frame.images.isin(["clean", "unseen"]) if images is None else frame.images.isin(images)
    by_seed = frame[chosen & (frame.calibrator == calibrator)].groupby(["title", "seed"], sort=False)[metric].mean()

    def shown(values: pd.Series) -> str:
        return f"{values.mean():.1f} ± {values.std():.1f}" if len(values) > 1 else f"{values.mean():.1f}"

    return by_seed.groupby("title", sort=False).agg(shown)


def table(columns: dict[str, pd.Series]) -> str:
    return markdown_table(["Method", *columns], pd.DataFrame(columns).reset_index().to_numpy().tolist())


def accuracy_and_ece(frame: pd.DataFrame, groups: dict[str, list[str] | None]) -> dict[str, pd.Series]:
    return {
        f"{group} {title}": column(frame, metric, images)
        for group, images in groups.items()
        for title, metric in (("accuracy", "accuracy"), ("ECE", "ece"))
    }


def calibrated_eces(frame: pd.DataFrame) -> dict[str, pd.Series]:
    return {
        "… after a temperature": column(frame, "ece", None, "temperature"),
        "… shift-aware": column(frame, "ece", None, "shift_aware"),
    }


def methods() -> str:
    frame = scores(FAST)
    return table(
        {"Seeds": frame.groupby("title", sort=False).seed.nunique().astype(str)}
        | accuracy_and_ece(frame, {"Clean": ["clean"], "Shifted": None})
        | calibrated_eces(frame)
    )


def groups() -> str:
    return table(accuracy_and_ece(scores(FAST), {"Unlike:": UNLIKE, "Noise and blur:": NOISE_AND_BLUR}))


def full() -> str:
    """`recipes/eval_shift.py` wrote these files, with the checkpoint's temperature as its calibrator."""
    lines = []
    for title, seed, file in FULL:
        run = read_json(RESULTS / f"{file}.json", "results")
        calibrators = {"none": run["test"], "temperature": run["test_calibrated"], "shift_aware": run["shift_aware"]}
        lines += run_lines(title, seed, calibrators)
    frame = pd.DataFrame(lines)
    return table(accuracy_and_ece(frame, {"Shifted": None}) | calibrated_eces(frame))


def longer() -> str:
    frame = scores(LONG)
    columns = accuracy_and_ece(frame, {"Clean": ["clean"], "Shifted": None})
    return table(columns | {"… after a temperature": column(frame, "ece", None, "temperature")})


def dinov2() -> str:
    frame = scores([("The defaults", "blood_cells_dinov2", "fgr_wide")])
    return table(accuracy_and_ece(frame, {"Own laboratory:": ["clean"], "`bccd`:": ["unseen"]}))


def pacs() -> str:
    frame = scores(PACS)
    frame = frame[~frame.test_set.str.endswith(("/1", "/5"))]  # all the runs have severity 3
    return table(
        accuracy_and_ece(frame, {"Clean": ["clean"], "Corrupted": None, "Other domains:": ["unseen"]})
        | {"… after T": column(frame, "ece", ["unseen"], "temperature")}
    )


TABLES = {function.__name__: function for function in (methods, groups, full, longer, dinov2, pacs)}


def by_corruption() -> Figure:
    frame = scores(FAST[:2]).query("calibrator == 'none'")
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots(1, 2, sharey=True)
    for ax, metric, label in zip(axes, ("accuracy", "ece"), ("Accuracy, %", "ECE, % (lower is better)"), strict=True):
        means = frame.groupby(["images", "title"], sort=False)[metric].mean().unstack(sort=False)
        names = [name.replace("_", " ") + (" *" if name in UNLIKE else "") for name in means.index]
        ax.hlines(names, means[CE], means[WIDE], color="0.8", zorder=1)
        ax.scatter(means[CE], names, color="0.45", label=CE)
        ax.scatter(means[WIDE], names, color="tab:blue", label="fgr_wide")
        ax.set_xlabel(label)
        ax.grid(axis="x", alpha=0.3)
    axes[1].set_xlim(left=0)
    axes[0].invert_yaxis()
    axes[1].legend()
    figure.suptitle("CIFAR-10 under each corruption, with no calibrator (* least like the training augmentations)")
    return figure


def perturbations() -> Figure:
    torch.manual_seed(2)
    photo = torch.tensor(load_sample_image("china.jpg")[:, :427]).permute(2, 0, 1) / 255
    copies = torch.nn.functional.interpolate(photo[None], 112, mode="area").expand(3, -1, -1, -1)
    figure = Figure(figsize=(13, 4), layout="constrained")
    for ax, kind in zip(figure.subplots(1, len(RandomPerturbation.KINDS)), RandomPerturbation.KINDS, strict=True):
        ax.imshow(torch.cat(list(RandomPerturbation(kinds=kind)(copies)), dim=1).permute(1, 2, 0))
        ax.set_title(kind, fontsize=9)
        ax.axis("off")
    figure.supxlabel("Photograph by danielbuechele on Flickr, CC BY 2.0, from scikit-learn's samples", fontsize=8)
    return figure


PICTURES = {"views": by_corruption, "perturbations": perturbations}
