"""What `restpoint drill` asks of the script that it runs, through the environment."""

import os
import threading
from pathlib import Path


def keeps_everything() -> bool:
    """Tell whether a drill needs every checkpoint, to compare it with another run's."""
    return bool(os.environ.get("RESTPOINT_DRILL_KEEP"))


def kill_is_due(first_step: int, saved_step: int) -> bool:
    """Tell whether this process has saved the step after which a drill wants to kill it."""
    step = os.environ.get("RESTPOINT_DRILL_PAUSE")
    return step is not None and first_step < int(step) <= saved_step


def await_kill() -> None:
    """Tell the drill that this process is ready to be killed, and block until it is."""
    Path(os.environ["RESTPOINT_DRILL_FLAG"]).touch()
    threading.Event().wait()
