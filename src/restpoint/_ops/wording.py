"""Wording that the page and the command line share."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def share_text(share: float) -> str:
    """A percentage, in which a small share never prints as zero."""
    if share == float("inf"):
        return "inf"
    return f"{100 * share:.3g}%" if share < 1 else f"{share:,.0%}"
