"""A long metrics file is handled in pieces, with the same result as a plain reading of the whole."""

import json
import tempfile
import tracemalloc
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from restpoint import StorageError
from restpoint._native import metric_lines, metrics
from restpoint._native.metrics import METRICS, MetricsFile, read_metrics
from restpoint._stores import LocalStore

ODD = ["not a row", '{"loss":1}', '{"step":1}{"step":2}']
rows = st.tuples(st.integers(0, 30), st.sampled_from("ab"), st.integers(0, 9))
logs = st.one_of(st.lists(rows | st.sampled_from(ODD)), st.lists(rows, unique_by=lambda row: row[0]).map(sorted))


class WithoutAppend(LocalStore):
    appendable = False


def small_pieces():
    return mock.patch.multiple(metric_lines, _PIECE=64, _OVERLAP=16, _HELD=100)


def written(kind, folder, log):
    Path(folder).mkdir(exist_ok=True)
    lines = (line if line in ODD else json.dumps({"step": line[0], line[1]: line[2]}) for line in log)
    Path(folder, METRICS).write_text("\n".join(lines))
    return kind(str(folder))


def table_of(log):
    table = {}
    for step, name, value in (line for line in log if line not in ODD):
        table.setdefault(step, {"step": step})[name] = value
    return [table[step] for step in sorted(table)]


def lines_of(path):
    return (
        [line if line in ODD else json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    )


@pytest.mark.parametrize("kind", [LocalStore, WithoutAppend])
@settings(max_examples=60, deadline=None)
@given(logs, st.integers(-1, 31), st.lists(rows, max_size=4))
def test_a_resume_keeps_sets_aside_and_merges_every_row(kind, log, step, later):
    with tempfile.TemporaryDirectory() as folder, small_pieces():
        file = MetricsFile(written(kind, folder, log), 2, step)
        for at, name, value in later:
            file.write({at: {name: value}}, durable=False)
        file.close()
        kept = [line for line in log if line not in ODD and line[0] <= step]
        aside = [row for row in table_of(log) if row["step"] > step] + [line for line in log if line in ODD]
        assert lines_of(Path(folder, METRICS)) == table_of(kept + later)
        assert lines_of(Path(folder, ".restpoint/superseded-metrics-000002.jsonl")) == aside


@pytest.mark.parametrize("kind", [LocalStore, WithoutAppend])
@settings(max_examples=40, deadline=None)
@given(st.lists(rows), st.lists(rows), st.integers(0, 31))
def test_rows_are_taken_from_another_file_in_batches(kind, ours, theirs, step):
    with tempfile.TemporaryDirectory() as folder, small_pieces(), mock.patch.object(metrics, "_BATCH", 3):
        file = MetricsFile(written(kind, f"{folder}/a", ours), 2, 31)
        file.take_from(written(kind, f"{folder}/b", theirs), lambda there, here: there, step)
        file.close()
        assert lines_of(Path(folder, "a", METRICS)) == table_of(ours + [row for row in theirs if row[0] <= step])


def test_a_file_that_is_replaced_between_two_reads_is_an_error_and_is_not_rewritten(tmp_path, monkeypatch):
    def read(self, *arguments):
        if next(reads) == when:
            written(LocalStore, tmp_path, edited)
        return real(self, *arguments)

    real, edited = LocalStore.read, [(step, "b", 7) for step in range(20)]
    monkeypatch.setattr(LocalStore, "read", read)
    for when in (1, 11):  # noqa: B007  In the first pass over the file, and in the second.
        store, reads = written(LocalStore, tmp_path, [(step, "a", 1) for step in range(20)]), iter(range(1000))
        with small_pieces(), pytest.raises(StorageError, match="changed while it was being read"):
            MetricsFile(store, 2, 17)
        assert lines_of(tmp_path / METRICS) == table_of(edited)


def test_the_memory_of_a_resume_does_not_grow_with_the_log(tmp_path):
    store = written(LocalStore, tmp_path, [(step, name, 1) for step in range(20_000) for name in "ab"[: 1 + step % 2]])
    with mock.patch.multiple(metric_lines, _PIECE=1 << 14, _HELD=0):
        tracemalloc.start()
        MetricsFile(store, 2, 15_000).close()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 2e6  # All the rows at once take 7 MB.
    assert len(read_metrics(store)) == 15_001
