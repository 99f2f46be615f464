"""The sentences that open a report: how accurate a model is, whether its confidence is right, and where it is worst."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.special import bdtr, bdtrc, ndtr

from fgr_accel.metrics._intervals import table_floor, table_interval
from fgr_accel.metrics._measure import measure_table
from fgr_accel.metrics._table import Table

# One-sided p-values. The first agrees with a 95% interval. Below the second, a report no longer vouches for a model.
_SIGNIFICANT, _DOUBTFUL = 0.025, 0.05
_USELESS_FLOOR = 0.08


class Judgement(NamedTuple):
    """A sentence on a model's probabilities, and what it amounts to. "unknown" is for too few samples."""

    sentence: str
    verdict: Literal["calibrated", "doubted", "unknown"] = "doubted"


def judge(table: Table) -> Judgement:
    """One sentence on whether the confidence is right or, for a binary or multi-label task, the risk.

    It vouches for no model that is significantly over-confident, or that is not shown to be better than chance.
    """
    return _judge_confidence(table) if table.task == "multiclass" else _judge_risk(table)


def _judge_confidence(table: Table) -> Judgement:
    """The judgement of the top class's confidence."""
    error, floor = table.binned.error(), table_floor(table, "ece").high
    confidence, accuracy = table.confidence.mean(), table.correct.mean()
    too_high, too_low = _gap_p_values(table)
    says = f"it says {confidence:.1%} on average and is right on {accuracy:.1%}"
    chance = _chance_accuracy(table)
    if bdtrc(table.correct.sum() - 1, len(table), chance) > _DOUBTFUL:
        return Judgement(
            f"Its confidence is of no proven use: {says}, which on {_samples(table)} cannot be shown to beat chance "
            f"({chance:.1%})."
        )
    if error > floor and abs(confidence - accuracy) < error / 2:
        return Judgement(
            f"Its confidence is off by {100 * error:.1f} points, too high in places and too low in others."
        )
    if error > floor or min(too_high, too_low) < _SIGNIFICANT:
        direction = f"{'slightly ' if error < 0.03 else ''}too {'high' if confidence > accuracy else 'low'}"
        return Judgement(f"Its confidence is {direction}: {says}, and the ECE is {error:.1%}.")
    if too_high < _DOUBTFUL:
        return Judgement(f"Its confidence may be too high: {says}. More samples would tell.")
    if floor > _USELESS_FLOOR:
        return Judgement(
            f"There are too few samples to judge its confidence: noise alone can give an ECE of {floor:.0%}.", "unknown"
        )
    return Judgement(
        f"Its confidence is calibrated, as far as {_samples(table)} can tell: the ECE of {error:.1%} is within "
        "sampling noise.",
        verdict="calibrated",
    )


def _gap_p_values(table: Table) -> tuple[float, float]:
    """The evidence that the mean confidence is too high, and that it is too low, as one-sided p-values.

    The binomial tail bounds that of a calibrated model's errors. The normal test is the one that the report's interval
    shows; it can only add doubt of a high confidence, since a sample without errors has no spread.
    """
    errors, rate, gaps = int((~table.correct).sum()), 1 - table.confidence.mean(), table.confidence - table.correct
    normal = ndtr(-gaps.mean() * math.sqrt(len(gaps)) / gaps.std()) if gaps.std() else 1.0
    return min(bdtrc(errors - 1, len(gaps), rate), normal), bdtr(errors, len(gaps), rate)


def _chance_accuracy(table: Table) -> float:
    """The accuracy of the same predictions on shuffled labels or, if all labels are one class, of a uniform guess."""
    classes, codes = np.unique([table.prediction, table.label], return_inverse=True)
    predicted, true = (np.bincount(side, minlength=len(classes)) / len(table) for side in codes.reshape(2, -1))
    if true.max() < 1:
        return float(predicted @ true)
    return 1 / (max(len(classes), 2) if table.full_scores is None else table.full_scores.scores.classes)


def _judge_risk(table: Table) -> Judgement:
    values = measure_table(table, ["mean_risk", "prevalence", "risk_ece"])
    risk, prevalence, gap = values["mean_risk"], values["prevalence"], table_interval(table, "risk_gap")
    subject = "The risk, over all labels," if table.task == "multilabel" else f"The risk of {table.label_names[0]}"
    if table.task == "binary" and prevalence > 0.75:  # the same error is plainer to see in the rare class
        subject = f"The risk of the rarer class, {'class 0' if table.classes is None else table.classes[0]},"
        risk, prevalence = 1 - risk, 1 - prevalence
    means = f"it averages {100 * risk:.3g}%, and the prevalence is {100 * prevalence:.3g}%"
    # A count that is far from any that the risks could give is no noise, even where the bootstrap sees no spread.
    spread = math.sqrt(max(risk * (1 - risk), 0) / len(table))
    if (gap.low > 0 or gap.high < 0) and (0 < prevalence < 1 or abs(risk - prevalence) > 2 * spread):
        low, high = sorted((risk, prevalence))
        size = f" about {high / low:.{int(high < 10 * low)}f}-fold" if low > 0 and high >= 1.5 * low else ""
        return Judgement(f"{subject} is {'over' if risk > prevalence else 'under'}-predicted{size}: {means}.")
    floor, slope = table_floor(table, "risk_ece").high, table_interval(table, "calibration_slope")
    if not table_interval(table, "auroc").low > 0.5:
        fault = "it is not shown to rank the samples better than chance"
    elif values["risk_ece"] > floor:
        fault = f"its ECE of {values['risk_ece']:.2%} is more than noise"
    elif slope.high < 1 or (table.task == "binary" and _gap_p_values(table)[0] < _DOUBTFUL):
        fault = "it is over-confident, with risks too near 0 and 1"
    elif floor > _USELESS_FLOOR:
        return Judgement(
            f"{subject} cannot be judged on {_samples(table)}: noise alone can give an ECE of {floor:.0%}.", "unknown"
        )
    else:
        return Judgement(
            f"{subject} is calibrated, as far as {_samples(table)} can tell: {means}.", verdict="calibrated"
        )
    return Judgement(f"{subject} is at best right on average: {means}, but {fault}.")


def _samples(table: Table) -> str:
    return "1 sample" if len(table) == 1 else f"{len(table):,} samples"


def findings(table: Table, summary: dict[str, Any]) -> list[str]:
    """Three sentences. `summary` is that of `table`. With domains, every number is that of one domain."""
    if len(summary.get("domains", ())) > 1:
        return _over_domains(summary["domains"])
    if table.task != "multiclass":
        worst = _worst_label(summary) if "labels" in summary else _worst_bin(summary)
        return [summary["finding"], _ranking(summary), worst]
    low, high = summary["intervals"]["accuracy"]
    accuracy = f"It is right on {summary['accuracy']:.1%} of {_samples(table)} ({low:.1%} to {high:.1%})."
    return [accuracy, summary["finding"], _worst_class(table)]


def excess_error(summary: dict[str, Any]) -> float:
    """By how much the ECE that a summary leads with exceeds that of a calibrated model."""
    name = "risk_ece" if "risk_ece" in summary else "ece"
    return summary[name] - summary[f"{name}_floor"]["value"]


def _over_domains(domains: dict[str, dict[str, Any]]) -> list[str]:
    name, worst = max(domains.items(), key=lambda item: (item[1]["verdict"] == "doubted", excess_error(item[1])))
    metric, title, subject = (
        ("auroc", "AUROC", "risk") if "risk_ece" in worst else ("accuracy", "accuracy", "confidence")
    )
    ranked = sorted((values[metric], domain) for domain, values in domains.items() if values[metric] >= 0)
    first = f"No domain has both outcomes, so there is no {title}."
    if ranked:
        (low, low_name), (high, high_name) = ranked[0], ranked[-1]
        first = f"Its {title} runs from {high:.1%} on {high_name} to {low:.1%} on {low_name}."
    verdicts, total = [values["verdict"] for values in domains.values()], len(domains)
    second = f"Its {subject} is within sampling noise of the truth in all {total} domains."
    if "doubted" in verdicts:
        second = f"Its {subject} is off, or in doubt, in {verdicts.count('doubted')} of the {total} domains."
    elif "unknown" in verdicts:
        second = f"No domain shows a fault, but {verdicts.count('unknown')} have too few samples to tell."
    return [first, second, f"It is worst on {name}. {worst['finding']}"]


class PredictedClass(NamedTuple):
    """The samples for which one class is predicted, and the gap between their two means in standard errors."""

    name: str
    rows: int
    confidence: float
    accuracy: float
    standard_errors: float


def worst_classes(table: Table, count: int) -> list[PredictedClass]:
    classes, index, rows = np.unique(table.prediction, return_inverse=True, return_counts=True)
    confidence, hits = np.bincount(index, table.confidence), np.bincount(index, table.correct)
    gaps = np.abs(confidence - hits) / np.sqrt(np.bincount(index, table.confidence * (1 - table.confidence)) + 1)
    return [
        PredictedClass(
            table.class_name(classes[at]), rows[at], confidence[at] / rows[at], hits[at] / rows[at], gaps[at]
        )
        for at in np.argsort(-gaps, kind="stable")[:count]
    ]


def _worst_class(table: Table) -> str:
    (worst,) = worst_classes(table, 1)
    if worst.standard_errors < 3:
        return "No predicted class stands out as worse than chance would make it."
    return (
        f"It is worst when it predicts {worst.name}: on those {worst.rows:,} samples it says {worst.confidence:.0%}, "
        f"and is right on {worst.accuracy:.0%}."
    )


def _ranking(summary: dict[str, Any]) -> str:
    if math.isnan(summary["auroc"]):
        return "All samples have the same outcome, so nothing shows how well the risk ranks them."
    low, high = summary["intervals"]["auroc"]
    return (
        f"A positive sample has a higher risk than a negative one {summary['auroc']:.1%} of the time "
        f"(AUROC, {low:.1%} to {high:.1%})."
    )


def _worst_bin(summary: dict[str, Any]) -> str:
    def standard_errors(part: dict[str, Any]) -> float:
        variance = part["rows"] * part["mean_risk"] * (1 - part["mean_risk"])
        return part["rows"] * abs(part["mean_risk"] - part["prevalence"]) / math.sqrt(variance + 1)

    worst = max(summary["risk_curve"], key=standard_errors)
    if standard_errors(worst) < 3:
        return "No range of risks is clearly off."
    return (
        f"The risk of {summary['positive_class']} is worst from {100 * worst['from']:g}% to {100 * worst['to']:g}%: "
        f"those {worst['rows']:,} samples average {worst['mean_risk']:.1%}, and {worst['prevalence']:.1%} are positive."
    )


def _worst_label(summary: dict[str, Any]) -> str:
    name, worst = max(summary["labels"].items(), key=lambda item: item[1]["risk_ece"])
    return (
        f"It is worst for {name}, with an ECE of {worst['risk_ece']:.2%}: that risk averages {worst['mean_risk']:.1%}, "
        f"and the prevalence is {worst['prevalence']:.1%}."
    )
