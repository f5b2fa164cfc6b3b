"""Run the zoo's cases, and print the tables of docs/zoo.md."""

import argparse
import importlib
import os
import pkgutil
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

# Some default configs name a backbone on the Hub.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import restpoint
from zoo import diffusers_models, optimizers, peft_methods, transformers_models
from zoo.results import FAULTS, Outcome, append_result, is_due, read_results
from zoo.sweep import sweep
from zoo.tables import progress_line, tables

ROOT = Path(__file__).parents[2]


def parse_arguments():
    parser = argparse.ArgumentParser(prog="make test-zoo ARGS=", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="families, names or ids, such as peft, 'Qwen*' or 'causal/*/lora'")
    parser.add_argument(
        "--results", type=Path, default=ROOT / "build/zoo.jsonl", help="the file that keeps the results"
    )
    parser.add_argument("--fresh", action="store_true", help="rerun even the cases that have a result on this commit")
    parser.add_argument(
        "--rerun",
        action="append",
        default=[],
        choices=[outcome.name.lower() for outcome in Outcome],
        help="keep the results of earlier commits, and rerun the cases that had this outcome",
    )
    parser.add_argument("--failed", action="store_true", help="the same for refused, wrong and crashed")
    parser.add_argument("--tables", action="store_true", help="run nothing, and print the tables of the results so far")
    parser.add_argument("--verbose", action="store_true", help="show what the cases print, and their tracebacks")
    return parser, parser.parse_args()


def matches(case, pattern):
    return any(fnmatchcase(text, pattern) for text in (case.family, case.name, f"{case.family}/{case.name}", case.id))


def import_what_cases_share():
    """Do once, before forking, what each child would otherwise do on first use."""
    get_checkpoint_conversion_mapping("llama")
    for module in pkgutil.walk_packages(restpoint.__path__, "restpoint."):
        if not module.name.startswith(
            ("restpoint.integrations", "restpoint.__main__", "restpoint._export.smoke_child")
        ):
            importlib.import_module(module.name)


def main():
    parser, options = parse_arguments()
    cases = [
        case for source in (optimizers, peft_methods, diffusers_models, transformers_models) for case in source.cases()
    ]
    if unknown := [pattern for pattern in options.patterns if not any(matches(case, pattern) for case in cases)]:
        parser.error(f"No case matches {unknown[0]!r}.")
    cases = list(
        dict.fromkeys(case for pattern in options.patterns or ["*"] for case in cases if matches(case, pattern))
    )

    git = ["git", "-C", ROOT, "describe", "--always", "--dirty", "--exclude=*"]
    commit = subprocess.run(git, capture_output=True, text=True, check=True).stdout.strip()
    results = {} if options.fresh else read_results(options.results)
    again = [Outcome[name.upper()] for name in options.rerun] + ([Outcome.REFUSED, *FAULTS] if options.failed else [])
    waiting = [case for case in cases if not options.tables and is_due(results.get(case.id), commit, again)]
    options.results.parent.mkdir(parents=True, exist_ok=True)
    import_what_cases_share()
    for number, result in enumerate(sweep(waiting, commit, options.verbose), 1):
        append_result(options.results, result)
        results[result.case] = result
        print(f"[{number}/{len(waiting)}] {progress_line(result)}", file=sys.stderr, flush=True)

    chosen = [results[case.id] for case in cases if case.id in results]
    print(tables(chosen, not_run=[case.family for case in cases if case.id not in results]))
    return int(any(result.has(*FAULTS) for result in chosen))


if __name__ == "__main__":
    sys.exit(main())
