"""Recognises passwords, tokens and keys among a user's settings, so that they are neither recorded nor printed."""

import re

HIDDEN = "<secret>"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*")
_ALWAYS = {"password", "passwd", "passphrase", "pwd", "secret", "secrets", "credential", "credentials", "apikey"}
_ALWAYS |= {"authorization", "auth", "cookie", "dsn", "webhook", "pat"}
# A tokenizer's special tokens are settings. Any other token is taken for a secret.
_TEXT_TOKENS = {"bos", "eos", "pad", "unk", "sep", "cls", "mask", "special", "start", "end", "stop", "eot", "image"}
_TEXT_TOKENS |= {"video", "audio", "placeholder", "initializer", "instance", "class", "trigger", "prefix", "suffix"}
# Most keys name a column or a field, so only these are taken for secrets.
_SECRET_KEYS = {"api", "access", "secret", "private", "auth", "license", "licence", "account", "ssh", "signing", "hf"}
_SECRET_KEYS |= {"encryption", "wandb", "comet", "neptune", "openai", "anthropic", "aws", "azure", "storage", "client"}
_BY_FORM = re.compile(
    r"\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|xox[a-z]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16})"
    r"|(?<=://)[^/\s@]+(?=@)|(?s:-----BEGIN [A-Z ]*PRIVATE KEY-----.*)"
    r"|(?i:(?<=[?&]sig=)|(?<=[?&]key=)|(?<=signature=))[^&\s]+|(?<=\bBearer )\S+"
)
_NAMED = re.compile(r"""(?<![\w-])(?:([\w-]{1,80})['"]?(?:=|: ?)['"]?|(--[\w-]{1,80}) (?!-))(?=([^\s'",;&)]+))""")
"""A name and the value after it, which is only looked at, since it may hold further names."""


def is_secret(name: str, value: object) -> bool:
    """Tell whether a setting's name says that this value is a secret. A switch or a count of tokens is none."""
    if value is None or isinstance(value, bool) or (isinstance(value, str) and not value):
        return False
    before, last = ["", "", *(word.lower() for word in _WORD.findall(name))][-2:]
    if last in _ALWAYS:
        return True
    if isinstance(value, int | float):
        return False
    return (last == "token" and before not in _TEXT_TOKENS) or (last in ("key", "keys") and before in _SECRET_KEYS)


def without_secrets(text: str) -> str:
    """Hide what looks like a secret inside a text, such as a URL's password or `--token=...` in a command."""
    text = _BY_FORM.sub(HIDDEN, text)
    secrets = [found.span(3) for found in _NAMED.finditer(text) if is_secret(found[1] or found[2], found[3])]
    pieces, done = [], 0
    for start, stop in secrets:
        if start >= done:
            pieces += [text[done:start], HIDDEN]
            done = stop
    return "".join([*pieces, text[done:]])
