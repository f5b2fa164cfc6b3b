"""Reads what a server answered from obstore's errors, which have it only as text."""

import html
import re

from obstore import exceptions

_NO_SUCH_KEY = re.compile(r"<Code>(NoSuchKey|BlobNotFound)</Code>")
# S3 answers 400 to a connection that was idle for 20 s, and to keys that expired while a request was being retried.
_TRY_AGAIN = re.compile(r"status code: (408|429|50[0234])|<Code>(RequestTimeout|ExpiredToken)</Code>")


def names_missing_key(error: Exception) -> bool:
    """Tell whether an error proves that a key is missing. A missing bucket gives 404 too, and so may a gateway."""
    return isinstance(error, FileNotFoundError) and bool(_NO_SUCH_KEY.search(str(error)))


def is_past_end(error: Exception) -> bool:
    """Tell whether a range was refused because the object ends before it."""
    # Some servers answer a range of an empty object with all of it, and Azurite with the range "0--1".
    return bool(re.search(r"status code: 416|non-partial response|was only \d+ bytes long|bytes 0--1/0", str(error)))


def refuses_conditions(error: Exception) -> bool:
    """Tell whether the server has no conditional writes."""
    return bool(re.search(r"501 Not Implemented|not yet implemented", str(error)))


def asks_for_retry(error: Exception) -> bool:
    """Tell whether the server answered, and its answer says that a later try may succeed."""
    return isinstance(error, exceptions.GenericError) and bool(_TRY_AGAIN.search(str(error)))


def is_unanswered(error: Exception) -> bool:
    """Tell whether the connection failed, broke or timed out."""
    return isinstance(error, exceptions.GenericError) and "HTTP error" in str(error)


def is_timeout(error: Exception) -> bool:
    """Tell whether the client gave up waiting for an answer."""
    return is_unanswered(error) and "TimedOut" in str(error)


def cause_of(error: Exception) -> str:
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
