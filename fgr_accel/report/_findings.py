"""The sentences that open the page: how accurate, whether the confidence can be trusted, and where it is worst."""

from typing import Any

from fgr_accel.metrics._table import Table
from fgr_accel.report._plots import worst_classes
from fgr_accel.report._risk_summary import risk_findings


def findings(table: Table, summary: dict[str, Any]) -> list[str]:
    """`summary` is that of `table`. With domains, every number is that of one domain."""
    if len(summary.get("domains", ())) > 1:
        return _over_domains(summary["domains"])
    if table.task != "multiclass":
        return risk_findings(table)
    low, high = summary["intervals"]["accuracy"]
    accuracy = f"It is right on {summary['accuracy']:.1%} of {len(table):,} rows ({low:.1%} to {high:.1%})."
    return [accuracy, _trust(summary), _worst_class(table)]


def main_error(summary: dict[str, Any]) -> str:
    """The name of the ECE that a summary leads with."""
    return "risk_ece" if "risk_ece" in summary else "ece"


def _beyond_noise(summary: dict[str, Any]) -> bool:
    error = main_error(summary)
    return summary[error] > summary[f"{error}_floor"]["high"]


def _trust(summary: dict[str, Any]) -> str:
    error, gap, floor = summary["ece"], summary["overconfidence"], summary["ece_floor"]["high"]
    if not _beyond_noise(summary):
        if floor > 0.08:
            return f"These rows are too few to judge its confidence: chance alone can give an ECE of {floor:.0%}."
        return f"Its confidence can be trusted on the whole: the ECE of {error:.1%} is within sampling noise."
    if abs(gap) < error / 2:
        return (
            f"Its confidence is off by {100 * error:.1f} points on average, too high in places and too low in others."
        )
    size = "slightly " if error < 0.03 else ""
    return (
        f"Its confidence is {size}too {'high' if gap > 0 else 'low'}: it says {summary['accuracy'] + gap:.1%} on "
        f"average, and the ECE of {error:.1%} is more than noise."
    )


def _worst_class(table: Table) -> str:
    (worst,) = worst_classes(table, 1)
    if worst.standard_errors < 3:
        return "No predicted class stands out as worse than chance would make it."
    return (
        f"It is worst when it predicts {worst.name}: on those {worst.rows:,} rows it says {worst.confidence:.0%}, and "
        f"is right on {worst.accuracy:.0%}."
    )


def _over_domains(domains: dict[str, dict[str, Any]]) -> list[str]:
    error = main_error(next(iter(domains.values())))
    name, worst = max(domains.items(), key=lambda item: item[1][error] - item[1][f"{error}_floor"]["value"])
    if error == "ece":
        metric, title, subject = "accuracy", "accuracy", "confidence"
        figures = f"it says {worst['accuracy'] + worst['overconfidence']:.0%} and is right on {worst['accuracy']:.0%}"
    else:
        metric, title, subject = "auroc", "AUROC", "risk"
        figures = f"the risk averages {worst['mean_risk']:.1%} and the true share is {worst['prevalence']:.1%}"
    ranked = sorted((values[metric], domain) for domain, values in domains.items() if values[metric] >= 0)
    first = f"No domain has both outcomes, so there is no {title}."
    if ranked:
        (low, low_name), (high, high_name) = ranked[0], ranked[-1]
        first = f"Its {title} runs from {high:.1%} on {high_name} to {low:.1%} on {low_name}."
    count = sum(map(_beyond_noise, domains.values()))
    second = f"Its {subject} is off by more than noise in {count} of the {len(domains)} domains."
    if not count:
        second = f"Its {subject} is within sampling noise of the truth in all {len(domains)} domains."
    return [first, second, f"It is worst on {name}, with an ECE of {worst[error]:.1%}: {figures}."]
