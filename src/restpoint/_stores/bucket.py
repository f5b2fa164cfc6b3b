"""Requests to one bucket, by full path. All of obstore's errors become ours here."""

import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple, TypeVar

from obstore import exceptions

from restpoint._errors import NotFoundError, StorageError
from restpoint._stores import answers
from restpoint._stores.base import join
from restpoint._stores.clients import Client, find_settings, make_client
from restpoint._stores.handover import send_in_parts
from restpoint._stores.owners import Stopwatch, lease_period, seconds_setting

PART = 16 << 20
_PARTS_AT_ONCE = 8
_MOST_PARTS = 9_000
_SILENCE = 120.0
"""How many seconds a request may go without an answer."""
_SENDING_FACTOR = 8
"""obstore counts the time spent sending as silence, so a large body gets this many times as long."""
_LARGE_BODY = 1 << 20
_SIGNATURE_LIFE = 240.0
"""obstore retries without signing again, and says to stay under five minutes."""
_T = TypeVar("_T")
_first_user: int | None = None

Version = dict[str, str]


class Stamped(NamedTuple):
    """An object's content and version."""

    data: bytes
    version: Version
    stamp: str | None
    """Which call to `put_if` wrote it."""


class _Pace(Enum):
    """How long a request is waited for."""

    BRIEF = auto()
    """An outage is not waited out."""
    PATIENT = auto()
    SENDING = auto()


class _TransientError(StorageError):
    """A request failed in a way that a later try may not."""

    timed_out = False


class Bucket:
    """Makes the requests to one bucket."""

    def __init__(self, scheme: str, name: str, root: str) -> None:
        self.url = f"{scheme}://{name}"
        self.conditional = True
        """False once the server has shown that it ignores or refuses conditional writes."""
        self._scheme, self._name, self._root = scheme, name, root
        patience = seconds_setting("RESTPOINT_RETRY_SECONDS", 180)
        self._patience = dict.fromkeys(_Pace, patience) | {_Pace.BRIEF: min(patience, max(2, lease_period() / 4))}
        self._clients: dict[_Pace, Client] = {}
        self._connecting = threading.Lock()
        self._parts_at_once = _PARTS_AT_ONCE
        self._has_written = False

    def list(self, folder: str) -> tuple[dict[str, int], list[str]]:
        found = self._call("list", folder, lambda client: client.list_with_delimiter(folder or None))
        return {item["path"]: item["size"] for item in found["objects"]}, [*found["common_prefixes"]]

    def walk(self, folder: str) -> dict[str, int]:
        found = self._call("list", folder, lambda client: client.list(folder or None).collect())
        return {item["path"]: item["size"] for item in found}

    def size(self, path: str, *, brief: bool = False) -> int:
        """Give an object's size. It uses a GET, since a HEAD does not tell a missing key from a missing bucket."""

        def request(client: Client) -> int:
            try:
                result = client.get(path, options={"range": (0, 1)})
            except exceptions.GenericError as error:
                if not answers.is_past_end(error):
                    raise
                return client.head(path)["size"]
            size = result.meta["size"]
            result.bytes()  # Frees the connection for the next request.
            return size

        return self._call("read", path, request, _pace(brief))

    def get(self, path: str, start: int, length: int | None) -> memoryview:
        def request(client: Client) -> memoryview:
            try:
                if length is not None:
                    return memoryview(client.get_range(path, start=start, length=length))
                return memoryview(client.get(path, options={"range": {"offset": start}} if start else {}).bytes())
            except exceptions.GenericError as error:
                if not answers.is_past_end(error):
                    raise
                return memoryview(b"")

        return self._call("read", path, request)

    def get_stamped(self, path: str, *, brief: bool = False) -> Stamped | None:
        def request(client: Client) -> Stamped:
            result = client.get(path)
            version, stamp = _version(result.meta), result.attributes.get("restpoint")
            return Stamped(bytes(result.bytes()), version, stamp)

        try:
            return self._call("read", path, request, _pace(brief))
        except NotFoundError:
            return None

    def version(self, path: str) -> Version | None:
        def request(client: Client) -> Version | None:
            with suppress(FileNotFoundError):
                return _version(client.head(path))
            return None

        return self._call("look at", path, request)

    def put(self, path: str, data: bytes) -> None:
        self._call("write", path, lambda client: client.put(path, data, use_multipart=False), _pace(False, data))

    def put_if(self, path: str, data: bytes, version: Version | None, *, brief: bool = False) -> Version | None:
        """Write only over this version, or, with None, only where nothing is. Returns None if another write won."""
        stamp = secrets.token_hex(8)

        def request(client: Client) -> Version | None:
            mode: Any = (version or "create") if self.conditional else "overwrite"
            try:
                return _version(client.put(path, data, mode=mode, attributes={"restpoint": stamp}, use_multipart=False))
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                return None
            except (exceptions.GenericError, NotImplementedError) as error:
                if not (self.conditional and answers.refuses_conditions(error)):
                    raise
                self.conditional = False
                return None

        for _ in range(5):
            if not (was_conditional := self.conditional):
                found = self.get_stamped(path, brief=brief)
                if (found.version if found else None) != version:
                    return None
            pace = _pace(brief, data)
            # obstore would spend all its patience on the 501 of a server that has no conditional writes.
            first = _Pace.BRIEF if pace is _Pace.PATIENT and not self._has_written else pace
            if written := self._call("write", path, request, first, self._patience[pace]):
                self._has_written = True
                return written
            if was_conditional != self.conditional:
                continue
            # If the answer to our write was lost, its retry has failed on that very write.
            found = self.get_stamped(path, brief=brief)
            if found and (found.stamp == stamp or (not found.stamp and found.data == data)):
                return found.version  # Some gateways drop the stamp.
            if found or version:
                return None
        raise StorageError(f"Could not write {self._locate(path)}: the server says both that it exists and not.")

    def upload(self, path: str, size: int, chunks: Iterable[bytes | memoryview], *, repeatable: bool) -> None:
        """Upload in parallel parts that refer to the chunks' own memory. If `chunks` fails, the upload is aborted.

        obstore retries a part by itself, but not after every fault. If the chunks stay valid, so that the upload is
        `repeatable`, it is then begun again.
        """
        source = iter(chunks)
        taken: list[bytes | memoryview] = []

        def from_the_start() -> Iterator[bytes | memoryview]:
            yield from taken.copy()
            for chunk in source:
                if repeatable:
                    taken.append(chunk)
                yield chunk

        def attempt() -> None:
            try:
                send_in_parts(partial(self._send, path, size), from_the_start())
            except _TransientError as error:
                if error.timed_out:  # The parts may have shared a line that is too slow for all of them.
                    self._parts_at_once = 1
                raise

        try:
            attempt()
        except _TransientError as error:
            if not repeatable:
                raise StorageError(*error.args) from None
            _retrying(attempt, self._patience[_Pace.SENDING])

    def delete(self, path: str, *, brief: bool = False) -> None:
        def request(client: Client) -> bool:
            try:
                client.delete(path)
            except FileNotFoundError as error:
                return answers.names_missing_key(error)
            return True

        if not self._call("delete", path, request, _pace(brief)):
            # On Azure, obstore drops the code that tells a missing blob from a missing container. A read has it.
            with suppress(NotFoundError):
                self.size(path, brief=brief)
                raise StorageError(f"Could not delete {self._locate(path)}: the server answered 404, yet still has it.")

    def _send(self, path: str, size: int, chunks: Iterator[bytes | memoryview]) -> None:
        with self._request("write", path, _Pace.SENDING) as client:
            part = max(PART, -(-size // _MOST_PARTS))
            client.put(path, chunks, chunk_size=part, max_concurrency=self._parts_at_once)

    def _call(
        self,
        action: str,
        path: str,
        request: Callable[[Client], _T],
        pace: _Pace = _Pace.PATIENT,
        patience: float | None = None,
    ) -> _T:
        """Make a request that is safe to repeat. obstore repeats no conditional write after a reset, and no 400."""

        def attempt() -> _T:
            with self._request(action, path, pace) as client:
                return request(client)

        return _retrying(attempt, patience or self._patience[pace])

    @contextmanager
    def _request(self, action: str, path: str, pace: _Pace) -> Iterator[Client]:
        """Give a client for one request, and translate its errors."""
        try:
            yield self._client(pace)
        except Exception as error:  # obstore, and botocore behind it, raise built-in errors too.
            if action == "read" and answers.names_missing_key(error):
                raise NotFoundError(f"There is no file {self._locate(path)}.") from None
            # Not chained: the server's answer can quote the key and the session token.
            message = f"Could not {action} {self._locate(path)}: {answers.cause_of(error)}."
            if self._clients and (answers.is_unanswered(error) or answers.asks_for_retry(error)):
                transient = _TransientError(message)
                transient.timed_out = answers.is_timeout(error)
                raise transient from None
            raise StorageError(message) from None

    def _client(self, pace: _Pace) -> Client:
        global _first_user
        _first_user = _first_user or os.getpid()
        if _first_user != os.getpid():  # obstore would wait for ever on threads that a fork does not copy.
            raise StorageError("this process was forked from one that had used an object store; start it with spawn")
        with self._connecting:
            if not self._clients:
                self._connect()
            if pace not in self._clients:
                self._clients[pace] = self._new_client(pace)
        return self._clients[pace]

    def _connect(self) -> None:
        """Make the first client. A wrong endpoint fails in seconds: only a server that has answered is waited for."""
        self._settings = find_settings(self._scheme)
        brief = self._new_client(_Pace.BRIEF)
        try:
            brief.get(join(self._root, ".restpoint/probe")).bytes()
        except (FileNotFoundError, exceptions.PermissionDeniedError):
            pass  # The next request reports these.
        except exceptions.GenericError as error:
            if not answers.asks_for_retry(error):
                raise
        self._clients = {_Pace.BRIEF: brief}

    def _new_client(self, pace: _Pace) -> Client:
        silence = {_Pace.BRIEF: 15, _Pace.PATIENT: _SILENCE, _Pace.SENDING: _SILENCE * _SENDING_FACTOR}[pace]
        patience = min(self._patience[pace], _SIGNATURE_LIFE)
        return make_client(self._scheme, self._name, self._settings, patience=patience, silence=silence)

    def _locate(self, path: str) -> str:
        return join(self.url, path)


def _pace(brief: bool, body: bytes = b"") -> _Pace:
    return _Pace.BRIEF if brief else _Pace.SENDING if len(body) > _LARGE_BODY else _Pace.PATIENT


def _retrying(attempt: Callable[[], _T], patience: float) -> _T:
    """Repeat an attempt while it fails in a way that may pass, for up to `patience` seconds."""
    elapsed, pause = Stopwatch(), 0.1
    while True:
        try:
            return attempt()
        except _TransientError as error:
            if elapsed.seconds + pause > patience:
                raise StorageError(*error.args) from None
        time.sleep(pause)
        pause = min(2 * pause, 5, patience / 8)


def _version(result: Any) -> Version:
    return {name: result[name] for name in ("e_tag", "version") if result[name]}
