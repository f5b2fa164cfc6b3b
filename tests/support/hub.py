"""Aims huggingface_hub at a server on loopback."""

from contextlib import contextmanager

import pytest
from huggingface_hub import constants, file_download, utils

from support.proxy import Proxy


def set_offline(monkeypatch, offline):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    _forget_sessions()


def _forget_sessions():
    """Before 1.0, a session keeps the offline setting that it was made with."""
    getattr(utils, "reset_sessions", lambda: None)()


@contextmanager
def hub_on_loopback(answer):
    with Proxy() as server, pytest.MonkeyPatch.context() as monkeypatch:
        server.rule = answer
        template = server.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.endpoint)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        for module in (constants, file_download):  # Before 1.0, the second has a copy of its own.
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert file_download.hf_hub_url("org/name", "file").startswith(server.endpoint)
        set_offline(monkeypatch, False)
        yield server
    _forget_sessions()
