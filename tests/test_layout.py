"""The package's imports run one way, so the extension can be read without the toolkit."""

import ast
import graphlib
from pathlib import Path

import order_calib as oc

PACKAGE = Path(oc.__file__).parent
EXTENSION = [{"runtime"}, {"reference"}, {"ops"}, {"nn"}]
TOOLKIT = [
    {"data"},
    {"maps", "metrics", "plots", "thresholds"},
    {"fitting", "storage"},
    {"cli", "integrations"},
]
LAYER = {part: layer for layer, parts in enumerate(EXTENSION + TOOLKIT) for part in parts}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def parts_imported_by(part):
    """The other parts that a part imports. The package's own public names count as "top"."""
    paths = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    assert paths, f"{part} is gone"
    found = set()
    for path in paths:
        for name in imported_names(path):
            package, _, rest = name.partition(".")
            other = rest.partition(".")[0]
            if package == "order_calib" and other not in (part, "_native", "__version__"):
                found.add(other if other in LAYER else "top")
    return found


def test_no_part_imports_a_higher_one():
    highest = max(LAYER.values())
    upward = [
        (part, other)
        for part, layer in LAYER.items()
        for other in parts_imported_by(part)
        if LAYER.get(other, highest) > layer
    ]
    assert upward == []


def test_no_parts_import_each_other():
    graph = {part: parts_imported_by(part) - {"top"} for part in LAYER}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(LAYER)


def test_only_public_modules_lie_at_the_top():
    modules = {path.stem for path in PACKAGE.glob("*.py")} - {"__init__", "__main__"}
    assert modules <= set(oc.__all__)
    folders = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert modules | folders == set(LAYER)


def test_only_the_backends_import_the_native_module():
    importers = [p for p in PACKAGE.rglob("*.py") if "order_calib._native" in imported_names(p)]
    assert importers == [PACKAGE / "runtime" / "backends.py"]
