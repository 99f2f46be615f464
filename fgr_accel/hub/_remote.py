"""Checkpoint folders to the Hub and back."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fgr_accel._core.files import StrPath, could_be_hub_id
from fgr_accel.calibrators import load_calibrator
from fgr_accel.hub._folders import restore_if_interrupted
from fgr_accel.hub._layout import (
    ADAPTER_CONFIG,
    ATTACHMENTS,
    CALIBRATOR,
    CARD,
    CONFIG,
    PICKLED_WEIGHTS,
    PUBLISHED,
    TOKENIZER,
    TOKENIZER_FILES,
    WEIGHTS,
)

_LOG_IN = "Pushing needs one with write access: run `hf auth login`, or set HF_TOKEN."


def locate(source: StrPath, needed: Sequence[str], revision: str | None, token: str | None) -> Path:
    """The checkpoint in the folder `source`, or a local copy of the Hub repository, which must have `needed`."""
    path = Path(source).expanduser()
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"{source} is a folder, which has no revisions. Leave the revision out.")
        return _checkpoint_in(path)
    if path.is_file():
        raise FileNotFoundError(f"{source} is a file, with no calibrator. Give a checkpoint folder, or a Hub id.")
    if not isinstance(source, str) or not could_be_hub_id(source):
        raise FileNotFoundError(f"There is no folder {source}. Give a checkpoint folder, or a Hub id: owner/name.")
    return _download(source, needed, revision, token)


def _checkpoint_in(folder: Path) -> Path:
    """The folder itself, or the one checkpoint of a recipe's run."""
    restore_if_interrupted(folder)
    if any((folder / name).exists() for name in (CONFIG, ADAPTER_CONFIG, CALIBRATOR)):
        return folder
    if (folder / "checkpoint").is_dir():
        return _checkpoint_in(folder / "checkpoint")
    found = sorted(folder.glob("*-seed*/checkpoint"))
    if len(found) > 1:
        raise ValueError(f"{folder} has several checkpoints. Give one of {[str(path.parent) for path in found[:10]]}.")
    return _checkpoint_in(found[0]) if found else folder


def _download(repo_id: str, needed: Sequence[str], revision: str | None, token: str | None) -> Path:
    """All files come from one commit."""
    from huggingface_hub import errors, hf_hub_download

    folder, lacking = None, None
    for name in dict.fromkeys([*needed, *PUBLISHED]):
        if name in TOKENIZER_FILES[1:] and not (folder and (folder / TOKENIZER).is_file()):
            continue
        try:
            folder = Path(hf_hub_download(repo_id, name, revision=revision, token=token)).parent
            revision = folder.name
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            absent = isinstance(error, errors.EntryNotFoundError)
            if name in needed and isinstance(error, errors.RemoteEntryNotFoundError):
                raise FileNotFoundError(_lacks(repo_id, name)) from None
            if absent and name == CALIBRATOR and name in needed:
                lacking = name  # offline, or behind a mirror: whether the config can be had shows the cause
            elif name in needed or not absent:
                raise OSError(
                    f"{repo_id} is no folder, and its {name} could not be had from the Hub ({type(error).__name__}). "
                    "Check the name, the revision and the connection; a private repository needs `hf auth login`."
                ) from None
        if lacking and folder:
            raise FileNotFoundError(_lacks(repo_id, lacking))
    assert folder is not None
    return folder


def _lacks(repo_id: str, name: str) -> str:
    cure = " Fit one with `fgr-accel calibrate`." if name == CALIBRATOR else ""
    return f"The Hub repository {repo_id} has no {name}.{cure}"


def check_push(repo_id: str, token: str | None) -> None:
    """Ask the Hub about the token before long work, and raise a ValueError if the push is sure to fail.

    The scopes of a fine-grained token are not checked. If the Hub cannot be asked, this warns.
    """
    from huggingface_hub import HfApi, errors

    _require_token(repo_id, token)
    try:
        with _connection_errors():
            account = HfApi(token=token, library_name="fgr-accel").whoami()
    except OSError as error:
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 401:
            raise ValueError(f"The Hub does not accept the token. {_LOG_IN}") from None
        warnings.warn(f"The Hub token could not be checked, so the push may fail ({error})", stacklevel=2)
        return
    role = ((account.get("auth") or {}).get("accessToken") or {}).get("role")
    if role == "read":
        raise ValueError(f"The Hub token can only read. {_LOG_IN}")
    owners = [account["name"], *(organisation["name"] for organisation in account.get("orgs") or [])]
    owner = repo_id.rpartition("/")[0]
    if role == "write" and owner and owner.lower() not in map(str.lower, owners):
        raise ValueError(f"The Hub token cannot push to {owner}. Name a repository of {' or '.join(owners)}.")


def _require_token(repo_id: str, token: str | None) -> None:
    from huggingface_hub import get_token
    from huggingface_hub.utils import validate_repo_id

    validate_repo_id(repo_id)
    if not (token or get_token()):
        raise ValueError(f"There is no Hub token. {_LOG_IN}")


def push_to_hub(folder: StrPath, repo_id: str, *, private: bool = True, token: str | None = None) -> str:
    """Send a checkpoint folder to the Hub in one commit.

    Only the checkpoint's own files are sent, and never its digests of images. Text that the repository's card
    already has is kept. An earlier pytorch_model.bin is removed, with a warning.

    Weights must be one model.safetensors. Since text on the Hub is kept, remove a paragraph of a published card there.
    A recipe with `--push-to-hub` checks the token before it trains, but the scopes of a fine-grained token show only
    at the push.

    Args:
        folder: A folder that `save_calibrated`, `fgr-accel calibrate` or the recipe wrote.
        repo_id: The repository, as owner/name.
        private: The visibility of a new repository. An existing one keeps its own.
        token: A Hub token with write access. Default: that of `hf auth login`.

    Returns:
        The address of the commit.
    """
    folder = _checkpoint_in(Path(folder))
    load_calibrator(folder / CALIBRATOR)
    for name in (CONFIG, WEIGHTS):
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder} has no {name}. Write the folder with save_calibrated first.")
    _require_token(repo_id, token)
    with _connection_errors():
        return _commit(folder, repo_id, private, token)


@contextlib.contextmanager
def _connection_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The HTTP client's errors are no OSError, and which client it is depends on huggingface_hub's version.
        if isinstance(error, OSError) or not type(error).__module__.startswith("httpx"):
            raise
        raise ConnectionError(f"The connection to the Hub failed ({error!r}). Try again.") from None


def _commit(folder: Path, repo_id: str, private: bool, token: str | None) -> str:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors

    from fgr_accel.hub._card import for_repository, merge_cards

    api = HfApi(token=token, library_name="fgr-accel")
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    files: dict[str, Path | bytes] = {name: folder / name for name in PUBLISHED if (folder / name).is_file()}
    if CARD in files:
        card = for_repository((folder / CARD).read_text(encoding="utf-8-sig"), repo_id)
        with contextlib.suppress(errors.RemoteEntryNotFoundError, errors.RevisionNotFoundError):
            published = Path(api.hf_hub_download(repo_id, CARD, force_download=True))
            card = merge_cards(published.read_text(encoding="utf-8-sig"), card)
        files[CARD] = card.encode()
    operations: list[Any] = [CommitOperationAdd(name, content) for name, content in files.items()]
    for name in ATTACHMENTS:  # they were made for the model that is being replaced
        if name not in files and api.file_exists(repo_id, name):
            operations.append(CommitOperationDelete(name))
    if outdated := api.file_exists(repo_id, PICKLED_WEIGHTS):
        operations.append(CommitOperationDelete(PICKLED_WEIGHTS))
    commit = api.create_commit(repo_id, operations, commit_message="Add the model with its calibrator")
    if outdated:
        warnings.warn(
            f"Removed {PICKLED_WEIGHTS} from {repo_id}, since it may hold other weights than the new {WEIGHTS}. The "
            "repository's earlier commits still have it.",
            stacklevel=3,
        )
    return commit.commit_url
