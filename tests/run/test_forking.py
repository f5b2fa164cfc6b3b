"""A Run does no harm to the children that its process forks."""

from support import processes
from support.runs import steps
from support.scripts import forking


def test_a_forked_child_can_exit_through_the_run(tmp_path):
    assert processes.run(forking.child_exits_through_the_run, tmp_path) == 0
    assert steps(tmp_path) == [2]


def test_a_child_that_was_just_forked_ends_on_sigterm(tmp_path):
    assert processes.run(forking.children_are_terminated_at_once, tmp_path) == 0
