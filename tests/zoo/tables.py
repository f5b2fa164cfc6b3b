"""Print results as the Markdown tables of docs/zoo.md."""

import platform
import re
from collections import Counter, defaultdict
from importlib.metadata import version

from zoo.results import FAULTS, Check, Outcome

LIBRARIES = (
    "torch",
    "transformers",
    "diffusers",
    "peft",
    "torchao",
    "bitsandbytes",
    "schedulefree",
    "pytorch-optimizer",
)


def progress_line(result):
    others = {check: verdict for check, verdict in result.verdicts.items() if verdict.outcome is not Outcome.RIGHT}
    checks_by_text = defaultdict(list)
    for check, verdict in others.items():
        checks_by_text[f"{verdict.outcome.value}: {verdict.detail}"].append(check.value)
    lines = [f"\n    {', '.join(checks)}: {text}" for text, checks in checks_by_text.items()]
    return result.case + ("".join(lines) or ": right")


def tables(results, not_run):
    """Format the results. `not_run` has the family of each case that has none yet."""
    by_family, by_check = defaultdict(list), {check.value: [] for check in Check}
    for result in results:
        by_family[result.case.partition("/")[0]].append(result)
        for check, verdict in result.verdicts.items():
            by_check[check.value].append(verdict)
    outcomes = [outcome.value.capitalize() for outcome in Outcome]
    families = [family_row(name, members) for name, members in {**by_family, "**All**": results}.items()]
    commits = Counter(result.commit for result in results).most_common()
    notes = Counter(note for result in results for note in result.notes)
    sections = {
        "By family": table(["Family", "Cases", "Built", *outcomes], families),
        "By check": table(["Check", *outcomes], [[name, *counts(found)] for name, found in by_check.items() if found]),
        "Wrong or crashed": by_message(results, FAULTS),
        "Refused": by_message(results, [Outcome.REFUSED]),
        "Not counted: the library fails": by_library_failure(results),
        "Not counted: no miniature": names_without_miniature(by_family),
        "Counted, but covering less": table(["Limit", "Cases"], notes.most_common()),
        "Versions": "\n\n".join(
            [
                ", ".join([f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in LIBRARIES)])
                + ".",
                table(["restpoint's commit", "Cases last run on it"], commits),
            ]
        ),
    }
    if not_run:
        sections = {"Not run": table(["Family", "Cases"], Counter(not_run).items()), **sections}
    return "\n\n".join(f"### {title}\n\n{body}" for title, body in sections.items())


def family_row(name, results):
    built = sum(not result.has(Outcome.NO_MINIATURE) for result in results)
    return [name, len(results), built, *counts(verdict for result in results for verdict in result.verdicts.values())]


def counts(verdicts):
    found = Counter(verdict.outcome for verdict in verdicts)
    return [found[outcome] for outcome in Outcome]


def by_message(results, outcomes):
    cases = defaultdict(list)
    for result in results:
        checks = defaultdict(list)
        for check, verdict in result.verdicts.items():
            if verdict.outcome in outcomes:
                checks[verdict.outcome.value, verdict.detail].append(check.value)
        for (outcome, detail), names in checks.items():
            cases[outcome, ", ".join(names), detail].append(result.case)
    rows = [[", ".join(ids), checks, outcome, code(detail)] for (outcome, checks, detail), ids in cases.items()]
    return table(["Cases", "Checks", "Outcome", "Message"], rows)


def by_library_failure(results):
    cases = defaultdict(list)
    for result in results:
        for check, verdict in result.verdicts.items():
            if verdict.outcome is Outcome.LIBRARY_FAILS:
                ours = verdict.uncounted.outcome.value if verdict.uncounted else "not run"
                cases[check.value, ours].append(result.case.partition("/")[2])
    return table(["Check", "restpoint", "Cases"], [[*key, ", ".join(ids)] for key, ids in sorted(cases.items())])


def names_without_miniature(by_family):
    rows = []
    for family, results in by_family.items():
        variants = defaultdict(dict)
        for result in results:
            _, name, *variant = result.case.split("/")
            variants[name]["/".join([name, *variant])] = result.has(Outcome.NO_MINIATURE)
        names = []
        for name, missing in variants.items():
            names += [name] if all(missing.values()) else [case for case in missing if missing[case]]
        if names:
            rows.append([family, ", ".join(names)])
    return table(["Family", "Cases"], rows)


def code(text):
    return "`" + re.sub(r"\s+", " ", text).replace("`", "'").replace("|", "\\|") + "`"


def table(header, rows):
    if not rows:
        return "None."
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
