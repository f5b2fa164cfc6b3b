"""A child process that holds a location's lock until its standard input is closed."""

import sys
import tempfile

from restpoint._stores import store_at

if __name__ == "__main__":
    location, key, temporary = sys.argv[1:]
    tempfile.tempdir = temporary  # On some mounts the lock is a file there, which both processes must see.
    lock = store_at(location).acquire_lock(key, location)
    print("The lock is held.", flush=True)
    sys.stdin.read()
    lock.release(remove=True)
