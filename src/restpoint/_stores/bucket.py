"""Requests to one bucket, by full path. All of obstore's errors become ours here."""

import html
import os
import queue
import re
import secrets
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from obstore import exceptions

from restpoint._errors import NotFoundError, StorageError
from restpoint._stores.base import join
from restpoint._stores.clients import Client, find_settings, make_client
from restpoint._stores.owners import seconds_setting

PART = 16 << 20
_PARTS_AT_ONCE = 8
_MOST_PARTS = 9_000
_NO_SUCH_KEY = re.compile(r"<Code>(NoSuchKey|BlobNotFound)</Code>")
_first_user: int | None = None

Version = dict[str, str]


class Stamped(NamedTuple):
    """An object's content and version."""

    data: bytes
    version: Version
    stamp: str | None
    """Which call to `put_if` wrote it."""


class Bucket:
    """Makes the requests to one bucket."""

    def __init__(self, scheme: str, name: str, root: str) -> None:
        self.url = f"{scheme}://{name}"
        self.conditional = True
        """False once the server has shown that it ignores or refuses conditional writes."""
        self._scheme, self._name, self._root = scheme, name, root
        self._patience = seconds_setting("RESTPOINT_RETRY_SECONDS", 180)
        self._clients: dict[bool, Client] = {}
        self._connecting = threading.Lock()

    def list(self, folder: str) -> tuple[dict[str, int], list[str]]:
        with self._request("list", folder) as client:
            found = client.list_with_delimiter(folder or None)
        return {item["path"]: item["size"] for item in found["objects"]}, [*found["common_prefixes"]]

    def walk(self, folder: str) -> dict[str, int]:
        with self._request("list", folder) as client:
            return {item["path"]: item["size"] for item in client.list(folder or None).collect()}

    def size(self, path: str) -> int:
        """Give an object's size. It uses a GET, since a HEAD does not tell a missing key from a missing bucket."""
        with self._request("read", path) as client:
            try:
                result = client.get(path, options={"range": (0, 1)})
            except exceptions.GenericError as error:
                if not _is_past_end(error):
                    raise
                return client.head(path)["size"]
            size = result.meta["size"]
            result.bytes()  # Frees the connection for the next request.
            return size

    def get(self, path: str, start: int, length: int | None) -> memoryview:
        with self._request("read", path) as client:
            try:
                if length is not None:
                    return memoryview(client.get_range(path, start=start, length=length))
                return memoryview(client.get(path, options={"range": {"offset": start}} if start else {}).bytes())
            except exceptions.GenericError as error:
                if not _is_past_end(error):
                    raise
                return memoryview(b"")

    def get_stamped(self, path: str, *, brief: bool = False) -> Stamped | None:
        try:
            with self._request("read", path, brief=brief) as client:
                result = client.get(path)
                version, stamp = _version(result.meta), result.attributes.get("restpoint")
                return Stamped(bytes(result.bytes()), version, stamp)
        except NotFoundError:
            return None

    def version(self, path: str) -> Version | None:
        with self._request("look at", path) as client, suppress(FileNotFoundError):
            return _version(client.head(path))
        return None

    def put(self, path: str, data: bytes) -> None:
        with self._request("write", path) as client:
            client.put(path, data, use_multipart=False)

    def put_if(self, path: str, data: bytes, version: Version | None, *, brief: bool = False) -> Version | None:
        """Write only over this version, or, with None, only where nothing is. Returns None if another write won."""
        stamp = secrets.token_hex(8)
        for _ in range(5):
            if not self.conditional:
                found = self.get_stamped(path, brief=brief)
                if (found.version if found else None) != version:
                    return None
            mode: Any = (version or "create") if self.conditional else "overwrite"
            with self._request("write", path, brief=brief) as client:
                try:
                    return _version(client.put(path, data, mode=mode, attributes={"restpoint": stamp}))
                except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                    pass
                except (exceptions.GenericError, NotImplementedError) as error:
                    if not (self.conditional and re.search(r"501 Not Implemented|not yet implemented", str(error))):
                        raise
                    self.conditional = False
                    continue
            # If the answer to our write was lost, its retry has failed on that very write.
            found = self.get_stamped(path, brief=brief)
            if found or version:
                return found.version if found and found.stamp == stamp else None
        raise StorageError(f"Could not write {self._locate(path)}: the server says both that it exists and not.")

    def upload(self, path: str, size: int, chunks: Iterable[bytes | memoryview]) -> None:
        """Upload in parallel parts that refer to the chunks' own memory. If `chunks` fails, the upload is aborted.

        obstore runs on a thread of its own, as it cannot be called again from inside `chunks`, and a copy does that.
        """
        handover: queue.Queue[bytes | memoryview | BaseException | None] = queue.Queue(1)
        errors: list[BaseException] = []
        ended = threading.Event()

        def received() -> Iterator[bytes | memoryview]:
            while not ended.is_set():
                item = handover.get()
                if item is not None and not isinstance(item, BaseException):
                    yield item
                    continue
                ended.set()
                if item is not None:
                    raise item

        def send() -> None:
            try:
                with self._request("write", path) as client:
                    part = max(PART, -(-size // _MOST_PARTS))
                    client.put(path, received(), chunk_size=part, max_concurrency=_PARTS_AT_ONCE)
            except BaseException as error:
                errors.append(error)
                while not ended.is_set():  # The other thread must never block on a full queue.
                    if not isinstance(handover.get(), bytes | memoryview):
                        ended.set()

        sender = threading.Thread(target=send, name="restpoint-upload", daemon=True)
        sender.start()
        ending: BaseException | None = InterruptedError("the source of the data failed")
        try:
            for chunk in chunks:
                if errors:
                    break
                handover.put(memoryview(chunk))
            ending = None
        finally:
            handover.put(ending)
            sender.join()
        if errors:
            raise errors[0]

    def delete(self, path: str, *, brief: bool = False) -> None:
        with self._request("delete", path, brief=brief) as client:
            try:
                client.delete(path)
            except FileNotFoundError as error:
                if not _NO_SUCH_KEY.search(str(error)):
                    raise

    @contextmanager
    def _request(self, action: str, path: str, *, brief: bool = False) -> Iterator[Client]:
        """Give a client for one request, and translate its errors. With `brief`, an outage is not waited out."""
        try:
            yield self._client(brief)
        except Exception as error:  # obstore, and botocore behind it, raise built-in errors too.
            # A 404 alone proves nothing: a missing bucket gives one, and so does a gateway whose server is down.
            if action == "read" and isinstance(error, FileNotFoundError) and _NO_SUCH_KEY.search(str(error)):
                raise NotFoundError(f"There is no file {self._locate(path)}.") from None
            # Not chained: the server's answer can quote the key and the session token.
            raise StorageError(f"Could not {action} {self._locate(path)}: {_cause(error)}.") from None

    def _client(self, brief: bool) -> Client:
        global _first_user
        _first_user = _first_user or os.getpid()
        if _first_user != os.getpid():  # obstore would wait for ever on threads that a fork does not copy.
            raise StorageError("this process was forked from one that had used an object store; start it with spawn")
        with self._connecting:
            if not self._clients:
                self._connect()
        return self._clients[brief]

    def _connect(self) -> None:
        """Make the clients. A wrong endpoint fails in seconds: only a server that has once answered is waited for."""
        settings = find_settings(self._scheme)
        brief = make_client(self._scheme, self._name, settings, patience=min(2, self._patience), silence=15)
        with suppress(FileNotFoundError, exceptions.PermissionDeniedError):  # The next request reports these.
            brief.get(join(self._root, ".restpoint/probe")).bytes()
        patient = make_client(self._scheme, self._name, settings, patience=self._patience, silence=120)
        self._clients = {True: brief, False: patient}

    def _locate(self, path: str) -> str:
        return join(self.url, path)


def _version(result: Any) -> Version:
    return {name: result[name] for name in ("e_tag", "version") if result[name]}


def _is_past_end(error: Exception) -> bool:
    # Some servers answer a range of an empty object with all of it.
    return bool(re.search(r"status code: 416|non-partial response|only 0 bytes long", str(error)))


def _cause(error: Exception) -> str:
    """Give the gist of an error, without what a URL or an answer can hold of secrets."""
    text = str(error)
    summary = text.partition("\n\nDebug source")[0]
    server = re.search(r"(https?://)(?:[^/\s]*@)?([^/\s?]+)", summary)
    who = server[1] + server[2] if server else "the server"
    if answer := re.search(r"<Code>(\w+)</Code>(?:\s*<Message>([^<\n]*))?", summary):
        return f"{who} answered {answer[1]}" + (f" ({html.unescape(answer[2]).rstrip('.')})" if answer[2] else "")
    if status := re.search(r"status code: (\d{3}[\w ]*)", summary):
        return f"{who} answered {status[1]}"
    if "incorrectly configured region" in summary:
        return "the bucket is in another region; set AWS_REGION to it"
    if "HTTP error" in summary:
        details = re.findall(r'(?:message|error): "([^"]+)"|\b(TimedOut|InvalidCertificate|BadScheme)\b', text)
        return f"no answer from {who} ({''.join(details[-1]) if details else 'the connection broke'})"
    summary = re.sub(r"(?<=://)[^/\s]*@|\?\S+", "", summary.strip() or type(error).__name__)
    return summary.splitlines()[0].rstrip(".")
