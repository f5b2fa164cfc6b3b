"""The words in which a restore's messages address its caller."""

from dataclasses import dataclass

BASE_CHECK = "restpoint.base"
"""The name in `skip` that waives the check of an adapter's base model."""


@dataclass(frozen=True, kw_only=True)
class CallerTerms:
    """The phrases of a restore's messages that depend on who called it. The defaults are those of `Run`.

    A user of the Trainer, of Lightning or of `load_head` has no `state` and no `skip`, and must not be told of them.
    Each piece of advice is whole sentences, or empty.
    """

    target: str = "the state that it was given"
    """Completes "LOCATION does not fit ..."."""
    entry: str = "state[{name!r}]"
    """The format of one entry's name."""
    on_mismatch: str = (
        "Build the objects as they were saved, or give Run the entries or tensors that should start fresh, "
        "as skip=[...]."
    )
    on_larger: str = ""
    """Follows the shapes of a tensor that has grown."""
    on_other_base: str = f"To use this base all the same, pass skip=[{BASE_CHECK!r}]."
    on_weights_only: str = "To start from its weights, give it to Run as init."
    setting: str = "{name}={value!r}"
    """The format in which an option of the run is set."""

    def name_of(self, entry: str) -> str:
        """Spell an entry's name as the caller knows it."""
        return self.entry.format(name=entry)


ON_LARGER = "; to keep the saved values in its leading part, name it in the option grow"
RUN_TERMS = CallerTerms(on_larger=ON_LARGER)
