"""One commit of one Hub model: its list of files, and their bytes, by way of huggingface_hub's cache."""

import json
import os
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from restpoint._errors import NotFoundError, StorageError, UsageError
from restpoint._log import log
from restpoint._stores.local import LocalStore

_COMMIT = re.compile(r"[0-9a-f]{40}")
_SMALL = 1 << 20
# Headers fit in this much. Who reads more of a file is after its values, and gets all of it into the cache.
_PEEK_BYTES = 3 << 20
_PEEK_REQUESTS = 24


class HubRepo:
    def __init__(self, repo_id: str, revision: str | None) -> None:
        self.id = repo_id
        self.name = f"{repo_id}@{revision}" if revision else repo_id
        self._revision = revision or "main"
        if {"", ".", ".."} & set(self._revision.split("/")):
            raise UsageError(f"{self._revision!r} is not a branch, a tag or a commit.")
        folder = "--".join(["models", *repo_id.split("/")])
        self._cache = LocalStore(os.path.join(constants.HF_HUB_CACHE, folder))
        # The cache holds only the files that were read. Offline, these lists tell the rest from files that don't exist.
        self._lists = LocalStore(os.path.join(constants.HF_ASSETS_CACHE, "restpoint", folder))
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._peeks: dict[str, list[int]] = defaultdict(list)
        self._cached: set[str] = set()
        self._offline = False
        self.commit, self.files = self._resolve()
        self._snapshot = self._cache.child(f"snapshots/{self.commit}")

    def read_into(self, key: str, start: int, buffer: memoryview) -> int:
        """Fill the buffer with a range that lies inside the file."""
        with self._locks[key]:
            if key not in self._cached and self._snapshot.size(key) is None:
                if self._offline:
                    raise StorageError(f"{self.name}:{key} is not in the Hub cache, and the Hub cannot be reached.")
                try:
                    if self._peek(key, start, buffer):
                        return len(buffer)
                    hub.hf_hub_download(self.id, key, revision=self.commit)
                except Exception as error:  # The client raises the errors of whichever HTTP library it is built on.
                    if _status(error) in (401, 403):  # The Hub lists a gated model's files to anyone.
                        raise self._gated() from error
                    raise StorageError(f"Could not download {self.name}:{key}: {_cause(error)}") from error
                self._remember_revision()
            self._cached.add(key)
        return self._snapshot.read_into(key, start, buffer)

    def _peek(self, key: str, start: int, buffer: memoryview) -> bool:
        """Read a little of a large file without downloading it, if the server allows."""
        peeks = self._peeks[key]
        peeks.append(len(buffer))
        if self.files[key] <= max(_SMALL, len(buffer)) or sum(peeks) > _PEEK_BYTES or len(peeks) > _PEEK_REQUESTS:
            return False
        span = f"{start}-{start + len(buffer) - 1}"
        headers = {**build_hf_headers(), "Range": f"bytes={span}", "Accept-Encoding": "identity"}
        with _get(hub.hf_hub_url(self.id, key, revision=self.commit), headers) as (answer, read):
            # On any other answer the download decides: it retries, and names the cause of a refusal.
            if answer.status_code != 206 or not answer.headers.get("content-range", "").startswith(f"bytes {span}/"):
                return False
            buffer[:] = read()
        return True

    def _resolve(self) -> tuple[str, dict[str, int]]:
        if _COMMIT.fullmatch(self._revision) and (files := self._known_files(self._revision)):
            return self._revision, files
        api = hub.HfApi()
        try:
            commit = api.model_info(self.id, revision=self._revision, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha or ""
            if not _COMMIT.fullmatch(commit):
                raise StorageError("its answer names no commit")
            return commit, self._known_files(commit) or self._list_files(api, commit)
        except errors.GatedRepoError as error:
            raise self._gated() from error
        except errors.RevisionNotFoundError as error:
            raise NotFoundError(f"{self.id} has no branch, tag or commit {self._revision}.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise NotFoundError(
                f"The Hub has no model {self.id}. If it is private, log in with `hf auth login`."
            ) from error
        except Exception as error:  # As above: whatever else went wrong, the Hub gave no answer.
            if _status(error) in (401, 403, 404):
                raise NotFoundError(f"The Hub has no model {self.name} that you may read.") from error
            return self._resolve_offline(error)

    def _gated(self) -> StorageError:
        return StorageError(
            f"{self.id} is gated, or your token may not read it. Accept its terms on its Hub page, and log in with "
            "`hf auth login`."
        )

    def _resolve_offline(self, error: Exception) -> tuple[str, dict[str, int]]:
        self._offline = True
        by_choice = isinstance(error, errors.OfflineModeIsEnabled)
        commit = self._revision
        with suppress(NotFoundError):
            commit = self._cache.read(f"refs/{self._revision}").decode().strip()
        known = self._known_files(commit)
        files = known or self._cache.walk(f"snapshots/{commit}")
        if not files and by_choice:
            raise NotFoundError(f"{self.name} is not in the Hub cache, and HF_HUB_OFFLINE is set.") from error
        if not files:
            raise StorageError(
                f"{self.name} is not in the Hub cache, and the Hub cannot be reached: {_cause(error)}"
            ) from error
        if not by_choice:
            log.warning("The Hub cannot be reached. Using the cached commit %s of %s.", commit[:8], self.id)
        if not known:
            log.info("Offline, only the %d cached files of %s can be seen; it may have more.", len(files), self.name)
        return commit, files

    def _list_files(self, api: hub.HfApi, commit: str) -> dict[str, int]:
        tree = api.list_repo_tree(self.id, revision=commit, recursive=True)
        files = {item.path: item.size for item in tree if isinstance(item, hub.hf_api.RepoFile)}
        with suppress(StorageError):  # A read-only cache only costs the next call a request.
            self._lists.publish(f"{commit}.json", json.dumps(files).encode())
        return files

    def _known_files(self, commit: str) -> dict[str, int]:
        with suppress(NotFoundError, StorageError, ValueError, TypeError):  # It is only a cache.
            return dict(json.loads(self._lists.read(f"{commit}.json")))
        return {}

    def _remember_revision(self) -> None:
        """Note the branch in the cache for offline use, since a download by commit does not."""
        if self._revision != self.commit:
            with suppress(StorageError):  # Another process may be writing the same note.
                self._cache.publish(f"refs/{self._revision}", self.commit.encode(), replace=True)


@contextmanager
def _get(url: str, headers: dict[str, str]) -> Iterator[tuple[Any, Callable[[], bytes]]]:
    """Send a GET, and give its answer with a function that reads the body.

    huggingface_hub's session is one of httpx from 1.0 on, and one of requests before.
    """
    session: Any = hub.get_session()
    options = {"headers": headers, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
    if callable(session.stream):
        with session.stream("GET", url, follow_redirects=True, **options) as answer:
            yield answer, answer.read
    else:
        with session.get(url, stream=True, **options) as answer:
            yield answer, lambda: answer.content


def _status(error: BaseException | None) -> int | None:
    """Give the HTTP status behind an error. The client wraps a 403 in an error about its cache."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(error.__cause__)


def _cause(error: Exception) -> str:
    """Give an error's first line without any query string, since download links are signed."""
    return re.sub(r"\?\S+", "", (str(error).strip() or type(error).__name__).splitlines()[0])
