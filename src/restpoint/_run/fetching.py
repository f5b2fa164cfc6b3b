"""Brings a run's folder up to date from its mirror, for a framework that looks into the folder before it resumes."""

from restpoint._dist.join import join_group
from restpoint._progress import ProgressCallback
from restpoint._run.coordinator import Coordinator
from restpoint._stores import Location, store_at


def fetch_newest(location: Location, mirror: Location, timeout: float) -> None:
    """Download the mirror's newest checkpoint if it outranks the folder's own. Every rank calls this."""
    coordinator = Coordinator(store_at(location), None, None, store_at(mirror))

    def fetch(heartbeat: ProgressCallback) -> None:
        try:
            coordinator.acquire_lock(heartbeat)
            if coordinator.mirror is not None:
                coordinator.mirror.fetcher.fetch_newest()
        finally:
            coordinator.release(None)

    with join_group(timeout) as group:
        channel = group.channel()
        channel.on_rank0(lambda: fetch(channel.heartbeat))
