"""Run cases in forked processes, so that the libraries are imported once and no case can end the sweep."""

import gc
import itertools
import logging
import logging.handlers
import multiprocessing
import os
import resource
import sys
import tempfile
import time
import traceback
from pathlib import Path

import psutil
import torch

from zoo.checks import Trial, describe, judge
from zoo.results import Outcome, Result, Verdict

CPU_SECONDS = 90
SILENT_SECONDS = 600
EXTRA_MEMORY = 4 << 30


def run_case(case, report=lambda verdicts: None):
    """Run a case in the current folder, and return its verdicts and its subject's notes.

    Before each stage, `report` gets the verdicts that hold if the process dies in that stage.
    """
    verdicts = {}

    def unless_finished(outcome):
        report({check: verdicts.get(check, Verdict(outcome)) for check in case.checks})

    unless_finished(Outcome.NO_MINIATURE)
    try:
        trial = Trial(case.make_subject())
    except Exception as error:
        traceback.print_exc()
        return dict.fromkeys(case.checks, Verdict(Outcome.NO_MINIATURE, describe(error))), []

    unless_finished(Outcome.LIBRARY_FAILS)
    library_failures = {}
    for check in case.checks:
        control, _ = trial.control_and_test(check)
        try:
            control()
        except Exception as error:
            traceback.print_exc()
            library_failures[check] = describe(error)

    for check in case.checks:
        unless_finished(Outcome.CRASHED)
        _, test = trial.control_and_test(check)
        verdicts[check] = judge(test)
        if check in library_failures:
            verdicts[check] = Verdict(Outcome.LIBRARY_FAILS, library_failures[check], uncounted=verdicts[check])
    return verdicts, list(trial.subject.notes)


def sweep(cases, commit, verbose=False):
    """Yield the result of each case. The variants of one name share a process, and so their miniature."""
    gc.freeze()  # Otherwise each child's collector would touch, and so copy, every page of the imports.
    for _, group in itertools.groupby(cases, lambda case: (case.family, case.name)):
        waiting = list(group)
        while waiting:
            results = run_in_child(waiting, commit, verbose)
            yield from results
            waiting = waiting[len(results) :]


def run_in_child(cases, commit, verbose):
    """Return the results of the cases, up to and including the one in which the process died."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    results, last_report = [], {}
    with tempfile.TemporaryDirectory(prefix="zoo-") as folder, receiver:
        child = context.Process(target=child_main, args=(cases, commit, folder, sender, verbose))
        child.start()
        sender.close()
        try:
            while len(results) < len(cases) and receiver.poll(SILENT_SECONDS):
                message = receiver.recv()
                if isinstance(message, Result):
                    results.append(message)
                else:
                    last_report = message
        except EOFError:
            child.join()
        finally:
            ending = "hung" if child.is_alive() else f"ended with status {child.exitcode}"
            child.kill()
            child.join()
    if len(results) < len(cases):
        for verdict in last_report.values():
            if verdict.outcome is not Outcome.RIGHT and not verdict.detail:
                verdict.detail = f"The process {ending}."
        results.append(Result(cases[len(results)].id, commit, last_report))
    return results


def child_main(cases, commit, folder, sender, verbose):
    memory = psutil.Process().memory_info().vms + EXTRA_MEMORY
    for limit, most in {resource.RLIMIT_AS: memory, resource.RLIMIT_CPU: CPU_SECONDS, resource.RLIMIT_CORE: 0}.items():
        resource.setrlimit(limit, (most, most))
    torch.seed = lambda: int(torch.randint(1 << 31, ()))  # Reformer seeds each layer's dropout from the system.
    if not verbose:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    log = logging.handlers.BufferingHandler(capacity=1000)
    log.setLevel(logging.WARNING)
    logging.getLogger("restpoint").addHandler(log)
    for index, case in enumerate(cases):
        case_folder = Path(folder, str(index))
        case_folder.mkdir()
        os.chdir(case_folder)
        started = time.process_time()
        verdicts, notes = run_case(case, sender.send)
        for verdict in verdicts.values():
            verdict.detail = verdict.detail.replace(folder, "...")
        warnings = sorted({record.getMessage().replace(folder, "...") for record in log.buffer})
        log.flush()
        sender.send(Result(case.id, commit, verdicts, notes, warnings, round(time.process_time() - started, 2)))
