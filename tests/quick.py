"""Chooses the cases that `--quick` keeps."""

import itertools
import random

# A wider row takes the emulator seconds.
WIDEST_EMULATED = 8193


def quick_cases(items):
    allowed = [item for item in items if is_allowed(item)]
    tests = itertools.groupby(allowed, lambda item: item.nodeid.partition("[")[0])
    return [item for _, cases in tests for item in covering(list(cases))]


def parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def backend_name(item):
    backend = parameters(item).get("backend") or parameters(item).get("native")
    return getattr(backend, "name", None)


def is_allowed(item):
    if item.config.getoption("--kernels") and not backend_name(item):
        return False  # it would not run those kernels
    if backend_name(item) == "emulator" and parameters(item).get("width", 0) > WIDEST_EMULATED:
        return False
    lists = [pair for mark in item.iter_markers("quick") for pair in mark.kwargs.items()]
    is_listed = all(parameters(item)[name] in values for name, values in lists)
    return is_listed and not item.get_closest_marker("slow")


def covering(cases):
    """A few cases in which each backend still meets each entry of each list of parameters."""
    if not backend_name(cases[0]):
        return cases
    mixed = random.Random(0).sample(cases, len(cases))
    unmet, kept = {case: meetings(case) for case in mixed}, set()
    while unmet:
        best = max(unmet, key=lambda case: len(unmet[case]))
        kept.add(best)
        met = unmet[best]
        unmet = {case: left for case, pairs in unmet.items() if (left := pairs - met)}
    return [case for case in cases if case in kept]


def meetings(case):
    values, backend = parameters(case), backend_name(case)
    lists = [mark.args[0] for mark in case.iter_markers("parametrize")]
    groups = [
        names.replace(",", " ").split() if isinstance(names, str) else names for names in lists
    ]
    return {(backend, *((name, id(values[name])) for name in group)) for group in [[], *groups]}
