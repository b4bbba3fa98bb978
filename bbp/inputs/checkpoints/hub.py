"""The model hub: revisions pinned to commits, their files, and downloads.

The hub's client does the retrying, and keeps the files. It keeps no list of a repository's branches and no checksums of
files that were never downloaded, so what the hub said is remembered here, and the same command works offline.
"""

import atexit
import errno
import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from bbp.core.errors import BbpError, CheckpointError
from bbp.core.files import cache_folder, write_atomically

log = logging.getLogger(__name__)

RETRIES = 3
TIMEOUT_SECONDS = 30
_SHA256 = re.compile("[0-9a-f]{64}")


@dataclass(frozen=True)
class Listing:
    """A revision's top-level files, with their sizes where the hub gives them."""

    repository: str
    commit: str
    files: dict[str, int | None]


class Unavailable(CheckpointError):
    """The hub refuses something, or cannot be reached. A rate limit is neither, since it passes."""


@contextmanager
def _asking(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's transports raise their own kinds
        raise _explain(error, what) from None


def _explain(error: Exception, what: str) -> CheckpointError:
    """Turn the client's error into bbp's. Nothing is quoted, since it could hold a token or a signed address."""
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return Unavailable(f"{what} is gated. Accept its terms on the hub, then run hf auth login.")
    if isinstance(error, OSError) and (error.filename or error.errno in (errno.ENOSPC, errno.EDQUOT)):
        return CheckpointError(
            f"Cannot write {what} ({error.strerror}). Free some space, set HF_HOME or pass --delete-downloads."
        )
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    status = getattr(response, "status_code", None)
    if status == 429:
        return CheckpointError(
            f"{what} did not arrive, because the hub is limiting your requests (HTTP 429). Run the command again in a"
            " few minutes; after hf auth login, the limit is higher."
        )
    cause = "offline" if constants.HF_HUB_OFFLINE else f"HTTP {status}" if status else type(error).__name__
    return Unavailable(
        f"{what} is not on this disk, and the hub did not deliver it ({cause}). Check the name, any revision and"
        " the connection. For a private model, run hf auth login."
    )


def _get(path: str, *, retry: bool) -> Any:
    """Ask the hub's API about a model. The client's own methods for that never retry, and one has no timeout."""
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff  # type: ignore[attr-defined]

    response = http_backoff(
        "GET",
        f"{constants.ENDPOINT}/api/models/{path}",
        headers=build_hf_headers(),
        timeout=TIMEOUT_SECONDS,
        max_retries=RETRIES if retry else 0,
        retry_on_status_codes=(429, 500, 502, 503, 504),
    )
    hf_raise_for_status(response)
    return response.json()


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
    known: list[str] | None = _recall(repository)
    try:
        with _asking(f"The list of the branches and tags of {repository}"):
            refs = _get(f"{repository}/refs", retry=known is None)
            names = list(dict.fromkeys(ref["name"] for ref in refs["branches"] + refs["tags"]))
    except CheckpointError as error:
        if known is None:
            cure = f"You can also name the revisions in place of --match and --count: {repository}@REVISION ..."
            raise type(error)(f"{error} {cure}") from None
        log.info(f"The hub does not list the branches of {repository} now. Using those it listed before.")
        return known
    _remember(repository, names)
    return names


def list_revision(address: str, commit: str | None) -> Listing:
    """List the files of `id@revision`, or of the commit that it was pinned to."""
    repository, _, revision = address.partition("@")
    revision = commit or revision
    known = _recall(f"{repository}@{revision}")
    if known and known["commit"] == revision:
        return Listing(**known)
    fallback = Listing(**known) if known else _cached_listing(repository, revision)
    try:
        with _asking(address.removesuffix("@main")):
            info = _get(f"{repository}/revision/{quote(revision, safe='')}?blobs=true", retry=fallback is None)
            files = {x["rfilename"]: x.get("size") for x in info["siblings"] if "/" not in x["rfilename"]}
            listing = Listing(repository, info["sha"], files)
    except CheckpointError:
        if fallback is None:
            raise
        return fallback
    for name in (revision, listing.commit):
        _remember(f"{repository}@{name}", asdict(listing))
    return listing


def _cached_listing(repository: str, revision: str) -> Listing | None:
    """List what another program left in the hub's cache."""
    with _asking(repository):
        config = cached_file(Listing(repository, revision, {}), "config.json")
    if config is None:
        return None
    return Listing(repository, config.parent.name, {x.name: None for x in config.parent.iterdir()})


def cached_file(listing: Listing, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(listing.repository, name, revision=listing.commit)
    return Path(path) if isinstance(path, str) else None


def _metadata(listing: Listing, name: str) -> tuple[int | None, str | None]:
    """Ask for a file's size and tag. A mirror need not say either."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    with suppress(CheckpointError), _asking(name):
        metadata = get_hf_file_metadata(hf_hub_url(listing.repository, name, revision=listing.commit))
        return metadata.size, metadata.etag
    return None, None


def file_size(listing: Listing, name: str) -> int | None:
    return listing.files.get(name) or _metadata(listing, name)[0]


def download(listing: Listing, name: str, *, into: Path | None = None) -> Path:
    """Download one file, into the hub's cache or a folder of its own."""
    from huggingface_hub import hf_hub_download

    if cached := cached_file(listing, name):
        return cached
    clean_up = atexit.register(partial(_remove_partial_download, into or _repository_folder(listing.repository)))
    try:
        with _asking(f"{name} of {listing.repository}"):
            return Path(hf_hub_download(listing.repository, name, revision=listing.commit, local_dir=into))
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
    key = f"{listing.repository}@{listing.commit}/{name}"
    if known := _recall(key):
        return str(known)
    # The cache links to a file that is named after its tag. That may be a link again, to one with another hash.
    cached = cached_file(listing, name)
    tag = cached.readlink().name if cached and cached.is_symlink() else _metadata(listing, name)[1] or ""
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
