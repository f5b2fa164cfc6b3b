"""A stub of Google Cloud Storage's XML API. It shows that obstore's requests fit our reading of Google's docs."""

import itertools
import json
import os
import re
import threading
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

from support.proxy import Proxy

_numbers = itertools.count(1)


def google_environment(endpoint):
    """All that a client needs. With OAuth disabled, it asks no token or metadata server."""
    account = {"gcs_base_url": endpoint, "disable_oauth": True}
    account |= dict.fromkeys(("client_email", "private_key", "private_key_id"), "")
    return {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account), **nowhere_else(endpoint)}


def nowhere_else(endpoint):
    """Settings that would bring even a request for the machine's account, or one for Google, to the loopback server."""
    names = ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP")
    return dict.fromkeys(names, endpoint.removeprefix("http://")) | {"HTTPS_PROXY": endpoint, "https_proxy": endpoint}


class _Object(NamedTuple):
    data: bytes
    generation: int
    metadata: dict

    @property
    def headers(self):
        modified = "Thu, 01 Jan 2026 00:00:00 GMT"
        return {"ETag": f'"{self.generation}"', "x-goog-generation": self.generation, "Last-Modified": modified}


def _error(status, code):
    return status, {}, f"<Error><Code>{code}</Code></Error>".encode()


class GcsStub(Proxy):
    """Keeps one bucket in memory. A `rule` injects faults, as on a proxy."""

    bucket = "bucket"

    def __init__(self):
        super().__init__()
        self.port = self.server_port
        self.environment = google_environment(self.endpoint)
        self._objects, self._uploads, self._busy = {}, {}, threading.Lock()

    def url(self):
        """A location that nothing has used."""
        return f"gs://{self.bucket}/{os.getpid()}-{next(_numbers)}"

    def forward(self, request):
        path, _, query = request.path.partition("?")
        bucket, _, key = unquote(path).lstrip("/").partition("/")
        query = dict(parse_qsl(query, keep_blank_values=True))
        if bucket != self.bucket:
            return _error(404, "NoSuchBucket")
        with self._busy:
            if "list-type" in query:
                return self._list(query.get("prefix", ""), query.get("delimiter"))
            if "uploads" in query or "uploadId" in query:
                return self._multipart(request, key, query)
            if request.method == "PUT":
                return self._put(request, key, request.body)
            if key not in self._objects:
                return _error(404, "NoSuchKey")
            if request.method == "DELETE":
                del self._objects[key]
                return 204, {}, b""
            return self._get(self._objects[key], request.headers.get("range"))

    def _put(self, request, key, data):
        current = self._objects[key].generation if key in self._objects else 0
        if int(request.headers.get("x-goog-if-generation-match", current)) != current:
            return _error(412, "PreconditionFailed")
        metadata = {name: value for name, value in request.headers.items() if name.startswith("x-goog-meta-")}
        self._objects[key] = _Object(data, next(_numbers), metadata)
        return 200, self._objects[key].headers, b""

    def _get(self, found, wanted):
        headers, size = found.headers | found.metadata, len(found.data)
        if wanted is None:
            return 200, headers, found.data
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", wanted).groups()
        first, last = int(first), min(int(last or size), size - 1)
        if first >= size:
            return _error(416, "InvalidRange")
        return 206, headers | {"Content-Range": f"bytes {first}-{last}/{size}"}, found.data[first : last + 1]

    def _list(self, prefix, delimiter):
        rows = {}
        for key in sorted(key for key in self._objects if key.startswith(prefix)):
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if delimiter and slash:
                rows[f"<CommonPrefixes><Prefix>{escape(prefix + name)}/</Prefix></CommonPrefixes>"] = None
            else:
                facts = f"<Size>{len(self._objects[key].data)}</Size><LastModified>2026-01-01T00:00:00Z</LastModified>"
                rows[f"<Contents><Key>{escape(key)}</Key>{facts}</Contents>"] = None
        return 200, {}, f"<ListBucketResult>{''.join(sorted(rows, reverse=True))}</ListBucketResult>".encode()

    def _multipart(self, request, key, query):
        if "uploads" in query:
            self._uploads[name := str(next(_numbers))] = {}
            return (
                200,
                {},
                f"<InitiateMultipartUploadResult><UploadId>{name}</UploadId></InitiateMultipartUploadResult>".encode(),
            )
        if query["uploadId"] not in self._uploads:
            return _error(404, "NoSuchUpload")
        if request.method == "PUT":
            self._uploads[query["uploadId"]][int(query["partNumber"])] = request.body
            return 200, {"ETag": f'"{query["partNumber"]}"'}, b""
        parts = self._uploads.pop(query["uploadId"])
        if request.method == "DELETE":
            return 204, {}, b""
        _, headers, _ = self._put(request, key, b"".join(parts[number] for number in sorted(parts)))
        return (
            200,
            headers,
            f"<CompleteMultipartUploadResult><ETag>{headers['ETag']}</ETag></CompleteMultipartUploadResult>".encode(),
        )
