"""Formats counts, shares and times in the same way for the report and for the command line."""

from datetime import datetime


def counted(count: int, noun: str) -> str:
    """Join a count and its noun: "1 file", "2,000 files"."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def share_text(share: float) -> str:
    """Format a share as a percentage, in which a small share never prints as zero."""
    if share == float("inf"):
        return "inf"
    return f"{100 * share:.3g}%" if share < 1 else f"{share:,.0%}"


def time_text(stamp: str | None) -> str:
    """Format an ISO 8601 time in this machine's time zone. Any other text is returned as it is."""
    try:
        return datetime.fromisoformat(stamp or "").astimezone().strftime("%Y-%m-%d %H:%M:%S")
    except (ValueError, OverflowError):
        return stamp or ""
