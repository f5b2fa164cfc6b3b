"""Pages in headless Chromium."""

import os
import subprocess

from support.parts import require
from support.processes import TIMEOUT

QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")


def chromium(page, profile, *flags, dark=False):
    command = [require("chromium"), "--headless", "--no-first-run", "--hide-scrollbars", f"--user-data-dir={profile}"]
    command += [f"--disable-{feature}" for feature in QUIET]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--blink-settings=preferredColorScheme={0 if dark else 1}"]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []  # It will not start as root otherwise.
    return subprocess.run(
        [*command, *flags, page.as_uri()], capture_output=True, text=True, timeout=TIMEOUT, check=True
    )
