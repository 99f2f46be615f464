"""The model card. One marked section and its evaluation results are ours; all else is the user's and is kept."""

import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import yaml
from huggingface_hub import EvalResult
from huggingface_hub.repocard import REGEX_YAML_BLOCK
from huggingface_hub.repocard_data import eval_results_to_model_index

from fgr_accel.hub._card_metrics import results_table

_START, _END = "<!-- fgr-accel: this section is rewritten at every save -->", "<!-- fgr-accel: end -->"
_SECTION = re.compile(f"{re.escape(_START)}.*?{re.escape(_END)}", re.DOTALL)
_OURS = {"evaluated_by": "fgr-accel"}
PLACEHOLDER = "FOLDER_OR_HUB_ID"


def card_text(results: dict[str, Any], replaced: str, source: str, metadata: Mapping[str, Any]) -> str:
    """The card to save. It keeps the text of the card that it replaces, or else that of the model's `source`."""
    card = merge_cards(replaced or source, _new_card(results), first=not replaced)
    own, text = _split(card)
    results_last = sorted((own | dict(metadata)).items(), key=lambda item: item[0] == "model-index")
    try:
        return _join(dict(results_last), text)
    except yaml.YAMLError:
        raise ValueError(f"metadata must hold only strings, numbers, lists and dicts, got {metadata!r}.") from None


def _new_card(results: dict[str, Any]) -> str:
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["text"] = _as_text
    evaluation, pipeline = results["evaluation"], f"{'text' if results.get('text') else 'image'}-classification"
    section = environment.from_string(Path(__file__).with_name("card.md.jinja").read_text(encoding="utf-8")).render(
        **results, table=evaluation and results_table(evaluation, _as_text), source=PLACEHOLDER, pipeline=pipeline
    )
    metadata = {
        "library_name": results["library"],
        "pipeline_tag": pipeline,
        "tags": [pipeline, "calibration", "fgr-accel"],
    }
    if evaluation is not None:
        metadata["model-index"] = eval_results_to_model_index(
            results["architecture"], _eval_results(evaluation, pipeline)
        )
    return _join(metadata, f"{_START}\n\n{section.strip()}\n\n{_END}\n")


def merge_cards(own: str, ours: str, first: bool = False) -> str:
    """The card `own` with the section and results of `ours`, and with any other paragraph that only `ours` has.

    A new section goes last, or `first`: above a card that was written for the uncalibrated model.
    """
    (metadata, text), (added, new_text) = _split(own), _split(ours)
    section = _SECTION.search(new_text)
    paragraphs = re.split(r"\n\s*\n", _SECTION.sub("\n\n", new_text))
    fresh = [paragraph.strip("\n") for paragraph in paragraphs if paragraph.strip() not in text]
    insert = "\n\n".join([*fresh, *([section[0]] if section else [])])
    text, replaced = _SECTION.subn(lambda _: insert, text, count=1)
    if not replaced:
        parts = [text.strip("\n"), insert]
        text = "\n\n".join(filter(None, parts[::-1] if first else parts)) + "\n"

    tags = [tag for side in (metadata, added) for tag in _listed(side.get("tags"))]
    models = _listed(metadata.get("model-index")) or _listed(added.get("model-index"))
    old, new = (
        [r for model in _listed(side.get("model-index"))[:1] for r in model.get("results") or []]
        for side in (metadata, added)
    )
    kept = [result for result in old if (result.get("dataset") or {}).get("args") != _OURS]
    results = kept + [result for result in new if result not in kept]
    library = {key: added[key] for key in ("library_name", "pipeline_tag") if key in added}
    merged = _without_local_paths(added | metadata | library | {"tags": list(dict.fromkeys(tags))})
    merged.pop("model-index", None)
    return _join(merged | ({"model-index": [models[0] | {"results": results}, *models[1:]]} if results else {}), text)


def _without_local_paths(metadata: dict[str, Any]) -> dict[str, Any]:
    """PEFT names a local base model by its path, which is private and makes the Hub refuse a push."""

    def is_local(name: Any) -> bool:
        return not re.fullmatch(r"([\w-][\w.-]*/)?[\w-][\w.-]*", str(name)) or Path(str(name)).is_dir()

    tags = [tag for tag in _listed(metadata.get("tags")) if not re.match(r"base_model:adapter:", str(tag))]
    metadata = metadata | {"tags": tags}
    if any(map(is_local, _listed(metadata.get("base_model")))):
        del metadata["base_model"]
    return metadata


def for_repository(card: str, repo_id: str) -> str:
    """The card as it is pushed. A model that goes back to where it came from is not its own base model."""
    card = card.replace(PLACEHOLDER, repo_id)
    metadata, text = _split(card)
    if metadata.get("base_model") != repo_id:
        return card
    return _join({key: value for key, value in metadata.items() if key != "base_model"}, text)


def _eval_results(evaluation: dict[str, Any], pipeline: str) -> list[EvalResult]:
    return [
        EvalResult(
            task_type=pipeline,
            dataset_type=_dataset_type(evaluation["data"]),
            dataset_name=evaluation["data"] if name == "all" else f"{evaluation['data']}, {name}",
            dataset_config=name.replace(" ", "_"),
            metric_type=metric,
            metric_value=round(group["after"][metric], 6),
            dataset_args=dict(_OURS),
        )
        for name, group in evaluation["groups"].items()
        for metric in group["after"]
        if group["after"][metric] is not None
    ]


def _dataset_type(data: str) -> str:
    """The Hub refuses a whole push unless this is an id of its own: ASCII, as name or owner/name."""
    name = unicodedata.normalize("NFKD", data.split(" (")[0]).encode("ascii", "ignore").decode()
    if re.fullmatch(r"([\w-]+/)?[\w.-]+", name):
        return name
    return re.sub(r"[^\w.-]+", "-", name).strip("-") or "unknown"


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _split(card: str) -> tuple[dict[str, Any], str]:
    match = REGEX_YAML_BLOCK.search(card)
    try:
        metadata = yaml.safe_load(match[2]) or {} if match else {}
    except yaml.YAMLError as error:
        raise ValueError(f"The YAML block at the top of README.md is not valid ({error}). Correct it.") from None
    return (metadata, card[match.end() :]) if match and isinstance(metadata, dict) else ({}, card)


def _join(metadata: dict[str, Any], text: str) -> str:
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)}---\n{text}"


def _as_text(value: Any) -> str:
    """Markdown that shows `value` as it is, on one line."""
    return re.sub(r"[\\`*_\[\]<>|~&$!#]", lambda match: f"&#{ord(match[0])};", " ".join(str(value).split()))
