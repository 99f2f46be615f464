"""Checkpoint folders to the Hub and back."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fgr_accel._core.files import StrPath, could_be_hub_id, read_json
from fgr_accel.calibrators import load_calibrator
from fgr_accel.hub import _layout as files

_LOG_IN = "Pushing needs one with write access: run `hf auth login`, or set HF_TOKEN."


def locate(source: StrPath, revision: str | None, token: str | None) -> Path:
    """The checkpoint in the folder `source`, or a local copy of one commit of the Hub repository."""
    path = Path(source).expanduser()
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"{source} is a folder, which has no revisions. Leave the revision out.")
        return files.checkpoint_in(path)
    if not isinstance(source, str) or not could_be_hub_id(source):
        raise FileNotFoundError(f"There is no folder {source}. Give a checkpoint folder, or a Hub id: owner/name.")
    from huggingface_hub import errors, snapshot_download

    try:
        with _connection_errors():
            options = {"allow_patterns": list(files.LOADED), "ignore_patterns": "*/*"}
            return Path(snapshot_download(source, revision=revision, token=token, **options))  # type: ignore[call-overload]
    except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
        raise OSError(
            f"{source} is no folder, and could not be had from the Hub ({type(error).__name__}). Check the name, the "
            "revision and the connection; a private repository needs `hf auth login`."
        ) from None


def check_push(repo_id: str, token: str | None, *, private: bool = True) -> None:
    """Ask the Hub about the token and the repository before long work, and raise a ValueError if a push would fail.

    The scopes of a fine-grained token are not checked. If the Hub cannot be asked, this warns.
    """
    from huggingface_hub import HfApi, errors

    _require_token(repo_id, token)
    try:
        with _connection_errors():
            api = HfApi(token=token, library_name="fgr-accel")
            account = api.whoami()
            if private:
                _refuse_public(api, repo_id if "/" in repo_id else f"{account['name']}/{repo_id}")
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


def _refuse_public(api: Any, repo_id: str) -> None:
    from huggingface_hub import errors

    with contextlib.suppress(errors.RepositoryNotFoundError):
        if api.model_info(repo_id).private is False:
            raise ValueError(
                f"{repo_id} exists and is public, so this push would publish the model. Give --public, or "
                "private=False in Python, to do that; or name another repository."
            )


def _require_token(repo_id: str, token: str | None) -> None:
    from huggingface_hub import get_token
    from huggingface_hub.utils import validate_repo_id

    validate_repo_id(repo_id)
    if not (token or get_token()):
        raise ValueError(f"There is no Hub token. {_LOG_IN}")


def push_to_hub(folder: StrPath, repo_id: str, *, private: bool = True, token: str | None = None) -> str:
    """Send a checkpoint folder to the Hub in one commit.

    Only the checkpoint's own files are sent, and never its hashes of images. The repository's files of an earlier model
    are removed, such as adapters, other weights and image processors; its earlier commits still have them.

    Text that the repository's card already has is kept, so remove a paragraph of a published card on the Hub. A recipe
    with `--push-to-hub` checks the token before it trains, but a fine-grained token's scopes show only at the push.

    Args:
        folder: A folder that `Calibrated.save`, a command or the recipe wrote.
        repo_id: The repository, as owner/name.
        private: A new repository is private, and an existing public one is refused. With False a new one is public,
            and an existing one stays as it is.
        token: A Hub token with write access. Default: that of `hf auth login`.

    Returns:
        The address of the commit.
    """
    folder = files.checkpoint_in(Path(folder).expanduser())
    load_calibrator(folder / files.CALIBRATOR)
    if not (folder / files.CONFIG).is_file() or not files.files_in(folder, files.WEIGHT_FILES):
        raise FileNotFoundError(f"{folder} lacks {files.CONFIG} or {files.WEIGHTS}. Save a calibrated model into it.")
    results = read_json(folder / files.RESULTS, "calibration") if (folder / files.RESULTS).is_file() else {}
    if "weights_file" in results and results["weights_file"] != files.hash_of_files(folder):
        raise ValueError(f"The weights in {folder} have changed since they were calibrated. Calibrate them again.")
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
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    from fgr_accel.hub._card import for_repository, merge_cards

    api = HfApi(token=token, library_name="fgr-accel")
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if private:
        _refuse_public(api, repo_id)
    present = files.matching(api.list_repo_files(repo_id), files.MODEL_FILES)
    sent: dict[str, Path | bytes] = {name: folder / name for name in files.files_in(folder, files.PUBLISHED)}
    if files.CARD in sent:
        published = Path(api.hf_hub_download(repo_id, files.CARD)) if files.CARD in present else None
        card = for_repository((folder / files.CARD).read_text(encoding="utf-8-sig"), repo_id)
        sent[files.CARD] = merge_cards(published.read_text(encoding="utf-8-sig") if published else "", card).encode()
    operations: list[Any] = [CommitOperationAdd(name, content) for name, content in sent.items()]
    operations += [CommitOperationDelete(name) for name in present if name not in sent and name != files.CARD]
    return api.create_commit(repo_id, operations, commit_message="Add the model with its calibrator").commit_url
