"""Read all the files of a folder, and damage one."""

import json
from pathlib import Path

from safetensors.torch import load_file

from restpoint._stores import store_at


def read_files(location):
    """Read every file under a folder or URL, and return the bytes by relative path."""
    if "://" in str(location):
        store = store_at(location)
        return {key: store.read(key) for key in store.walk()}
    files = sorted(path for path in Path(location).rglob("*") if path.is_file())
    return {path.relative_to(location).as_posix(): path.read_bytes() for path in files}


def read_run_files(location):
    """Read every file but a run's lock, which names its latest holder."""
    return {key: data for key, data in read_files(location).items() if Path(key).name != "lock"}


def read_json(path):
    return json.loads(Path(path).read_text())


def tensors_in(folder):
    return {name: t for file in sorted(Path(folder).glob("*.safetensors")) for name, t in load_file(file).items()}


def flip_bit(path, position=-1, bit=0):
    """Flip one bit of the file's byte at `position`."""
    data = bytearray(Path(path).read_bytes())
    data[position] ^= 1 << bit
    Path(path).write_bytes(data)


def flip_tensor_bit(path, tensor):
    """Flip the lowest bit of a tensor's first value, wherever it lies in the file."""
    flip_bit(path, Path(path).read_bytes().index(tensor.detach().contiguous().numpy().tobytes()))
