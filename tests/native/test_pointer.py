"""The `.ckpt` pointer file."""

from pathlib import Path

import pytest

from restpoint import DamagedError
from restpoint._native.pointer import encode_pointer, read_pointer
from restpoint._stores import store_at


def read(folder, content):
    (folder / "last.ckpt").write_bytes(content)
    return read_pointer(store_at(folder), "last.ckpt")


def test_the_released_pointers_are_written_again_byte_for_byte():
    files = list((Path(__file__).parents[1] / "compatibility/frozen").rglob("*.ckpt"))
    assert files
    for file in files:
        pointer = read_pointer(store_at(file.parent), file.name)
        assert encode_pointer(pointer.folder, pointer.last_of) == file.read_bytes()


@pytest.mark.parametrize(
    ("content", "folder"),
    [
        (b'{"restpoint":\n  "checkpoint-4-2", "later": 1}', "checkpoint-4-2"),
        (b'{"restpoint": "renamed_v1.2"}', "renamed_v1.2"),
        (b'{"restpoint":"checkpoint-4","note":"The chec', "checkpoint-4"),
    ],
)
def test_an_edited_or_cut_pointer_is_read_if_its_name_is_whole(tmp_path, content, folder):
    assert read(tmp_path, content).folder == folder


@pytest.mark.parametrize("rest", [b'"checkpoint-4', b'"../checkpoint-4"}', b'"a/b"}', b'".."}', b'""}', b"4}"])
def test_a_pointer_that_names_no_folder_beside_it_is_damaged(tmp_path, rest):
    with pytest.raises(DamagedError, match=r"last\.ckpt is damaged"):
        read(tmp_path, b'{"restpoint":' + rest)


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04", b'{"other": 1}'])
def test_any_other_file_is_no_pointer(tmp_path, content):
    assert read(tmp_path, content) is None
