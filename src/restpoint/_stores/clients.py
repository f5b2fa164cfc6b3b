"""obstore clients, set up with the credentials that the user already has."""

import json
import os
from datetime import datetime, timedelta, timezone
from typing import Any

from obstore.store import AzureStore, GCSStore, S3Store

from restpoint._errors import StorageError

Client = S3Store | GCSStore | AzureStore
_KINDS: dict[str, Any] = {"s3": S3Store, "gs": GCSStore, "az": AzureStore}


def find_settings(scheme: str) -> dict[str, Any]:
    """Gather the settings that obstore does not find in the environment by itself."""
    return _aws_settings() if scheme == "s3" else _google_settings() if scheme == "gs" else {}


def make_client(scheme: str, bucket: str, settings: dict[str, Any], *, patience: float, silence: float) -> Client:
    """Make a client that retries a request for `patience` seconds, and ends a try after `silence` with no answer."""
    # The default limit of 30 s on a whole request would fail large parts on a slow line.
    options: dict[str, Any] = {"timeout": timedelta(hours=1), "read_timeout": timedelta(seconds=silence)}
    options["allow_http"] = True  # Only an endpoint that the user has named can be plain HTTP.
    if scheme == "s3" and (bundle := _variable("AWS_CA_BUNDLE")):
        with open(bundle, "rb") as certificates:
            options["root_certificate"] = certificates.read()
    retries = {
        "max_retries": 10_000,
        "retry_timeout": timedelta(seconds=patience),
        "backoff": {"max_backoff": timedelta(seconds=min(5, max(0.2, patience / 8)))},
    }
    client: Client = _KINDS[scheme](bucket, client_options=options, retry_config=retries, **settings)
    return client


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _aws_settings() -> dict[str, Any]:
    settings: dict[str, Any] = {
        "endpoint": _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
        "region": _variable("AWS_REGION", "AWS_DEFAULT_REGION"),
    }
    unsigned = (_variable("AWS_SKIP_SIGNATURE") or "").lower() in ("1", "true", "yes", "on")
    needs_keys = not (unsigned or _variable("AWS_ACCESS_KEY_ID"))
    config = os.path.expanduser(_variable("AWS_CONFIG_FILE") or "~/.aws/config")
    if needs_keys or os.path.isfile(config):
        found = _from_aws_profile(with_keys=needs_keys)
        settings = found | {name: value for name, value in settings.items() if value}
    return {name: value for name, value in settings.items() if value}


def _from_aws_profile(*, with_keys: bool) -> dict[str, Any]:
    """Read the AWS profile through botocore, which knows single sign-on, roles and instance credentials too."""
    try:
        import botocore.session
    except ModuleNotFoundError as error:
        if not with_keys:
            return {}
        raise StorageError("AWS_ACCESS_KEY_ID is not set, and profiles need: pip install 'restpoint[cloud]'") from error
    session = botocore.session.Session()
    profile = session.get_scoped_config()
    service = session.full_config.get("services", {}).get(profile.get("services"), {}).get("s3", {})
    found = {"endpoint": service.get("endpoint_url") or profile.get("endpoint_url"), "region": profile.get("region")}
    if not with_keys:
        return found
    credentials = session.get_credentials()
    if credentials is None:
        raise StorageError(
            "there are no AWS credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; "
            "for a public bucket, AWS_SKIP_SIGNATURE=true"
        )

    def current() -> dict[str, Any]:
        keys = credentials.get_frozen_credentials()
        # botocore renews keys at least ten minutes before they expire.
        expiry = datetime.now(timezone.utc) + timedelta(minutes=9)
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": expiry,
        }

    current()  # An expired login should fail here, with botocore's own advice.
    return found | {"credential_provider": current}


def _google_settings() -> dict[str, Any]:
    """Let google-auth read the kinds of credentials that obstore lacks, such as workload identity federation."""
    path = _variable("GOOGLE_APPLICATION_CREDENTIALS")
    if not path or _variable("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH", "GOOGLE_SERVICE_ACCOUNT_KEY"):
        return {}
    with open(path, "rb") as file:
        kind = json.load(file).get("type")
    if kind in ("service_account", "authorized_user"):
        return {}
    try:
        import google.auth
        from google.auth.credentials import with_scopes_if_required
        from google.auth.transport.requests import Request
    except ImportError as error:
        raise StorageError(f"credentials of the type {kind} need: pip install 'google-auth[requests]'") from error
    # Loaded without scopes, since with them google-auth also asks a server for the project's name.
    unscoped, _ = google.auth.load_credentials_from_file(path)
    credentials = with_scopes_if_required(unscoped, ["https://www.googleapis.com/auth/cloud-platform"])

    def current() -> dict[str, Any]:
        credentials.refresh(Request())
        expiry = credentials.expiry
        return {"token": credentials.token, "expires_at": expiry and expiry.replace(tzinfo=timezone.utc)}

    return {"credential_provider": current}
