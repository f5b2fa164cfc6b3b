"""Azurite, Microsoft's emulator of Azure Blob Storage, on loopback and with its telemetry off."""

import base64
import hmac
import http.client
import itertools
import os
import subprocess
from email.utils import formatdate

from support import parts
from support.servers import free_port, wait_until

ACCOUNT, KEY = "testaccount", base64.b64encode(b"testsecret-7f3a").decode()
_PROGRAM = parts.PARTS / "azurite/node_modules/azurite/dist/src/blob/main.js"
_numbers = itertools.count()


def azure_environment(endpoint):
    """All that a client needs. With a key, it asks no token or metadata server."""
    return {
        "AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT,
        "AZURE_STORAGE_ACCOUNT_KEY": KEY,
        "AZURE_STORAGE_ENDPOINT": f"{endpoint}/{ACCOUNT}",
        "AZURE_MSI_ENDPOINT": endpoint,
    }


class Azurite:
    bucket = "container"

    def __init__(self, folder):
        self._node = parts.require("node")
        if not _PROGRAM.exists():
            parts.absent("needs Azurite: run .ci/install-parts")
        self.folder = folder
        self.port = free_port()
        self.environment = azure_environment(f"http://127.0.0.1:{self.port}")

    def __enter__(self):
        options = ["--blobHost", "127.0.0.1", "--blobPort", str(self.port), "--inMemoryPersistence"]
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [self._node, _PROGRAM, *options, "--disableTelemetry", "--silent"],
                env={"HOME": str(self.folder), "AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"},
                cwd=self.folder,
                stdout=log,
                stderr=log,
            )
        try:
            wait_until(self._create_container, "Azurite is up")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()

    def url(self):
        """A location that nothing has used."""
        return f"az://{self.bucket}/{os.getpid()}-{next(_numbers)}"

    def _create_container(self):
        assert self._process.poll() is None, (self.folder / "log").read_text()
        headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
        path = f"/{ACCOUNT}/{self.bucket}"
        lines = ["PUT", *[""] * 11, *(f"{name}:{value}" for name, value in headers.items())]
        text = "\n".join([*lines, f"/{ACCOUNT}{path}", "restype:container"])
        signature = base64.b64encode(hmac.digest(base64.b64decode(KEY), text.encode(), "sha256")).decode()
        headers["Authorization"] = f"SharedKey {ACCOUNT}:{signature}"
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        try:
            connection.request("PUT", f"{path}?restype=container", headers=headers)
            answer = connection.getresponse()
            assert answer.status == 201, answer.read()
        except OSError:
            return False
        finally:
            connection.close()
        return True
