"""Checkpoint folders to the Hub and back."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from fgr_accel._core.files import StrPath
from fgr_accel.calibrators import FILE_NAME, load_calibrator
from fgr_accel.hub._card_metrics import DIAGRAM, RESULTS
from fgr_accel.hub._model_libraries import CONFIG, PROCESSOR, WEIGHTS
from fgr_accel.hub._save import CARD

_OPTIONAL = (PROCESSOR, RESULTS, DIAGRAM, CARD)


def locate(source: StrPath, needed: Sequence[str], revision: str | None, token: str | None) -> Path:
    """The folder `source`, or a local copy of the Hub repository of that name, all from one commit."""
    path = Path(source).expanduser()
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"{source} is a folder, which has no revisions. Leave the revision out.")
        return path
    if not isinstance(source, str) or source.startswith((".", "/", "~")) or source.count("/") != 1 or path.exists():
        raise FileNotFoundError(f"There is no folder {source}. Give a checkpoint folder, or a Hub id: owner/name.")
    from huggingface_hub import errors, hf_hub_download

    folder = path
    for name in (*needed, *_OPTIONAL):
        try:
            folder = Path(hf_hub_download(source, name, revision=revision, token=token)).parent
            revision = folder.name
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            absent = isinstance(error, errors.RemoteEntryNotFoundError)
            if name in needed and absent:
                cure = " Fit one with `fgr-accel calibrate`." if name == FILE_NAME else ""
                raise FileNotFoundError(f"The Hub repository {source} has no {name}.{cure}") from None
            if name in needed or not isinstance(error, errors.EntryNotFoundError):
                raise OSError(
                    f"{source} is no folder, and its {name} could not be had from the Hub ({type(error).__name__}). "
                    "Check the name, the revision and the connection; a private repository needs `hf auth login`."
                ) from None
    return folder


def check_push(repo_id: str, token: str | None) -> None:
    from huggingface_hub import get_token
    from huggingface_hub.utils import validate_repo_id

    validate_repo_id(repo_id)
    if not (token or get_token()):
        raise ValueError("Pushing needs a Hub token with write access. Run `hf auth login`, or set HF_TOKEN.")


def push_to_hub(folder: StrPath, repo_id: str, *, private: bool = True, token: str | None = None) -> str:
    """Send a checkpoint folder to the Hub in one commit, and return that commit's address.

    Only the checkpoint's own files are sent. Text that the repository's card already has is kept.

    Args:
        private: the visibility of a new repository. An existing one keeps its own.
    """
    from huggingface_hub import CommitOperationAdd, HfApi, errors

    from fgr_accel.hub._card import PLACEHOLDER, merge_cards

    folder = Path(folder)
    load_calibrator(folder / FILE_NAME)
    for name in (CONFIG, WEIGHTS):
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder} has no {name}. Write the folder with save_calibrated first.")
    check_push(repo_id, token)
    api = HfApi(token=token, library_name="fgr-accel")
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    files: dict[str, Path | bytes] = {
        name: folder / name for name in (CONFIG, WEIGHTS, FILE_NAME, *_OPTIONAL) if (folder / name).is_file()
    }
    if CARD in files:
        card = (folder / CARD).read_text(encoding="utf-8-sig").replace(PLACEHOLDER, repo_id)
        with contextlib.suppress(errors.RemoteEntryNotFoundError, errors.RevisionNotFoundError):
            card = merge_cards(
                Path(api.hf_hub_download(repo_id, CARD, force_download=True)).read_text(encoding="utf-8-sig"), card
            )
        files[CARD] = card.encode()
    operations = [CommitOperationAdd(name, content) for name, content in files.items()]
    return api.create_commit(repo_id, operations, commit_message="Add the model with its calibrator").commit_url
