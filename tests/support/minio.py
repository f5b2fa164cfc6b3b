"""A real S3 server on loopback. The benchmark uses it too."""

import itertools
import os
import subprocess
import urllib.request

from support.parts import require
from support.servers import free_port, wait_until

KEY, SECRET = "testkey", "testsecret-7f3a"
_numbers = itertools.count()


def s3_environment(endpoint):
    """All that a client needs, so that it looks nowhere else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_METADATA_ENDPOINT": endpoint,
    }


def use_environment(environment):
    """Make these the process's only cloud settings."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
        del os.environ[name]
    os.environ.update(environment)


class Minio:
    bucket = "bucket"

    def __init__(self, folder):
        self._program = require("minio")
        self.folder = folder
        self.port = free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.environment = s3_environment(self.endpoint)
        (folder / "data" / self.bucket).mkdir(parents=True)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()

    def start(self):
        settings = {
            "HOME": str(self.folder),
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
        }
        address = ["--address", f"127.0.0.1:{self.port}", "--certs-dir", self.folder / "certs"]
        command = [self._program, "server", self.folder / "data", *address, "--quiet"]
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(command, env=settings, stdout=log, stderr=log)
        wait_until(self._ready, "MinIO is up")

    @property
    def pid(self):
        return self._process.pid

    def kill(self):
        self._process.kill()
        self._process.wait()

    def url(self):
        """A location that nothing has used."""
        return f"s3://{self.bucket}/{os.getpid()}-{next(_numbers)}"

    def client(self):
        """An S3 client that is not the one under test."""
        import boto3

        return boto3.client(
            "s3", "us-east-1", endpoint_url=self.endpoint, aws_access_key_id=KEY, aws_secret_access_key=SECRET
        )

    def _ready(self):
        assert self._process.poll() is None, (self.folder / "log").read_text()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(f"{self.endpoint}/minio/health/cluster", timeout=5):
                return True
        except OSError:
            return False
