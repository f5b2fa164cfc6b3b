"""What `restpoint drill` asks of a run, through the environment."""

import os
import threading
from pathlib import Path


def keeps_everything() -> bool:
    return bool(os.environ.get("RESTPOINT_DRILL_KEEP"))


def pauses(first_step: int, saved_step: int) -> bool:
    step = os.environ.get("RESTPOINT_DRILL_PAUSE")
    return step is not None and first_step < int(step) <= saved_step


def await_kill() -> None:
    Path(os.environ["RESTPOINT_DRILL_FLAG"]).touch()
    threading.Event().wait()
