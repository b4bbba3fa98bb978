"""The model hub: revisions pinned to commits, and downloads that survive a bad connection.

What the hub said is remembered, so that the same command works offline.
"""

import atexit
import errno
import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from bbp.core.errors import BbpError, CheckpointError
from bbp.core.files import cache_folder, write_atomically
from bbp.core.threads import in_background

log = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_SECONDS = (1, 4)
TIMEOUT_SECONDS = 30
_SHA256 = re.compile("[0-9a-f]{64}")
LONGEST_RATE_LIMIT = 1800  # seconds of waiting, in all, for one request
UNSTATED_RATE_LIMIT = 60  # seconds


@dataclass(frozen=True)
class Listing:
    """A revision's top-level files, with their sizes where the hub gives them."""

    repository: str
    commit: str
    files: dict[str, int | None]


class _Unreachable(CheckpointError):
    """The hub gave no answer, as against a refusal."""


class _RateLimited(_Unreachable):
    def __init__(self, what: str, seconds: float) -> None:
        super().__init__(
            f"The hub is limiting your requests (HTTP 429), and did not deliver {what}. Run the command again in"
            f" {seconds:.0f} seconds; after hf auth login, the limit is higher."
        )
        self.seconds = seconds


def _ask(request: Callable[[], T], what: str, *, retry: bool = True) -> T:
    """Make a request of the hub, waiting out a rate limit and trying again after a lost connection."""
    from huggingface_hub import constants

    pauses = list(RETRY_SECONDS) if retry and not constants.HF_HUB_OFFLINE else []
    patience: float = LONGEST_RATE_LIMIT if retry else 0
    while True:
        try:
            return request()
        except Exception as error:  # the client's transports raise their own kinds
            failure = _explain(error, what)
        if isinstance(failure, _RateLimited):
            if failure.seconds > patience:
                raise failure
            log.info(f"The hub is limiting your requests. Waiting {failure.seconds:.0f} seconds.")
            patience -= max(failure.seconds, UNSTATED_RATE_LIMIT)  # so that short waits do not go on for ever
            time.sleep(failure.seconds)
        elif pauses and isinstance(failure, _Unreachable):
            time.sleep(pauses.pop(0))
        else:
            raise failure


def _seconds_to_wait(headers: Any) -> float:
    """Read how long to wait. Retry-After gives seconds or a date, and the hub's RateLimit header seconds as `t`."""
    asked = headers.get("Retry-After", "").strip()
    if match := re.fullmatch(r"([0-9]{1,9})(\.[0-9]*)?", asked):
        return float(match[0])
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(asked).timestamp() - time.time())
    match = re.search(r"\bt=([0-9]{1,9})", headers.get("RateLimit", ""))
    return float(match[1]) if match else UNSTATED_RATE_LIMIT


def _explain(error: Exception, what: str) -> CheckpointError:
    """Turn the client's error into bbp's. Nothing is quoted, since it could hold a token or a signed address."""
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return CheckpointError(f"{what} is gated. Accept its terms on the hub, then run hf auth login.")
    if isinstance(error, errors.RevisionNotFoundError):
        return CheckpointError(f"{what}: the hub has no such revision. Check the branch's name.")
    if isinstance(error, errors.HFValidationError):
        return CheckpointError(f"{what} is neither a folder here nor a hub id. Check the name.")
    if isinstance(error, OSError) and (error.filename or error.errno in (errno.ENOSPC, errno.EDQUOT)):
        return CheckpointError(
            f"Cannot write {what} ({error.strerror}). Free some space, set HF_HOME or pass --delete-downloads."
        )
    if (response := getattr(error, "response", None)) is None:
        response = getattr(error.__cause__, "response", None)
    if (status := getattr(response, "status_code", None)) in (400, 401, 403, 404):
        return CheckpointError(
            f"{what} is not on this disk, and the hub does not serve it (HTTP {status})."
            " Check the name; for a private model, run hf auth login."
        )
    if response is not None and status == 429:
        return _RateLimited(what, _seconds_to_wait(response.headers))
    cause = "offline" if constants.HF_HUB_OFFLINE else f"HTTP {status}" if status else type(error).__name__
    return _Unreachable(
        f"{what} is not on this disk, and the hub did not deliver it ({cause}). Check the name and the connection."
    )


def _memo(key: str) -> Path:
    digest = hashlib.sha256(f"{os.environ.get('HF_ENDPOINT', '')} {key}".encode()).hexdigest()
    return cache_folder() / "hub" / f"{digest[:32]}.json"


def _recall(key: str) -> Any:
    with suppress(OSError, ValueError):
        return json.loads(_memo(key).read_bytes())
    return None


def _remember(key: str, value: Any) -> None:
    with suppress(BbpError):
        write_atomically(_memo(key), json.dumps(value).encode())


def revisions(repository: str) -> list[str]:
    """List a repository's branches and tags."""
    from huggingface_hub import HfApi

    def request() -> Any:
        """Ask from a thread, because this one call of the client takes no timeout."""
        return in_background(lambda: HfApi().list_repo_refs(repository), "bbp-list").result(TIMEOUT_SECONDS)

    known: list[str] | None = _recall(repository)
    try:
        refs = _ask(request, repository, retry=known is None)
    except CheckpointError as error:
        if known is not None:
            log.info(f"The hub does not list the branches of {repository} now. Using those it listed before.")
            return known
        if isinstance(error, _RateLimited):
            raise
        check = "It gave no answer: check the connection" if isinstance(error, _Unreachable) else "Check the name"
        raise BbpError(
            f"The hub does not list the branches and tags of {repository}. {check}, or name the revisions in place"
            f" of --match and --count: {repository}@REVISION ..."
        ) from None
    names = list(dict.fromkeys(ref.name for ref in (*refs.branches, *refs.tags)))
    _remember(repository, names)
    return names


def list_revision(address: str, commit: str | None) -> Listing:
    """List the files of `id@revision`, or of the commit that it was pinned to."""
    repository, _, revision = address.partition("@")
    revision = commit or revision
    known = _recall(f"{repository}@{revision}")
    if known and known["commit"] == revision:
        return Listing(**known)
    from huggingface_hub import HfApi

    fallback = Listing(**known) if known else _cached_listing(repository, revision)
    try:
        info = _ask(
            lambda: HfApi().model_info(repository, revision=revision, files_metadata=True, timeout=TIMEOUT_SECONDS),
            address.removesuffix("@main"),
            retry=fallback is None,
        )
    except CheckpointError as error:
        if fallback and (isinstance(error, _Unreachable) or fallback.commit == revision):
            return fallback
        raise
    files = {x.rfilename: x.size for x in info.siblings or [] if "/" not in x.rfilename}
    listing = Listing(repository, str(info.sha), files)
    for name in (revision, listing.commit):
        _remember(f"{repository}@{name}", asdict(listing))
    return listing


def _cached_listing(repository: str, revision: str) -> Listing | None:
    """List what another program left in the hub's cache."""
    config = _ask(lambda: cached_file(Listing(repository, revision, {}), "config.json"), repository, retry=False)
    if config is None:
        return None
    return Listing(repository, config.parent.name, {x.name: None for x in config.parent.iterdir()})


def cached_file(listing: Listing, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(listing.repository, name, revision=listing.commit)
    return Path(path) if isinstance(path, str) else None


def file_size(listing: Listing, name: str) -> int | None:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    if listing.files.get(name) is not None:
        return listing.files[name]
    with suppress(CheckpointError):
        address = hf_hub_url(listing.repository, name, revision=listing.commit)
        return _ask(lambda: get_hf_file_metadata(address), name, retry=False).size
    return None


def download(listing: Listing, name: str, *, into: Path | None = None) -> Path:
    """Download one file, into the hub's cache or a folder of its own."""
    from huggingface_hub import hf_hub_download

    if cached := cached_file(listing, name):
        return cached
    request = partial(hf_hub_download, listing.repository, name, revision=listing.commit, local_dir=into)
    clean_up = atexit.register(partial(_remove_partial_download, into or _repository_folder(listing.repository)))
    try:
        return Path(_ask(request, f"{name} of {listing.repository}"))
    finally:
        atexit.unregister(clean_up)


def _remove_partial_download(folder: Path) -> None:
    """Delete the files in this folder that a background download has open, which the hub's client never resumes.

    The client does so itself when it is interrupted, but a thread is simply stopped. Only Linux lists open files.
    """
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            if (path := link.readlink()).suffix == ".incomplete" and path.is_relative_to(folder.resolve()):
                path.unlink()


def checksum(listing: Listing, name: str) -> str | None:
    """Give a file's sha256 without downloading it, or None where a mirror or an offline cache does not say."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    key = f"{listing.repository}@{listing.commit}/{name}"
    if known := _recall(key):
        return str(known)
    tag = (cached_file(listing, name) or Path()).resolve().name  # the cache names a file after its tag
    if not _SHA256.fullmatch(tag):
        with suppress(CheckpointError):
            address = hf_hub_url(listing.repository, name, revision=listing.commit)
            tag = _ask(lambda: get_hf_file_metadata(address), name, retry=False).etag or ""
    if not _SHA256.fullmatch(tag):
        return None
    _remember(key, tag)
    return tag


def downloaded_checksum(listing: Listing, name: str, into: Path | None) -> str:
    """Compute a file's sha256 from the file itself, and remember it."""
    with download(listing, name, into=into).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    _remember(f"{listing.repository}@{listing.commit}/{name}", digest)
    return digest


def is_cached(repository: str) -> bool:
    return any(_repository_folder(repository).glob("snapshots/*/config.json"))


def _repository_folder(repository: str) -> Path:
    return cache_root() / f"models--{repository.replace('/', '--')}"


def cache_root() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)
