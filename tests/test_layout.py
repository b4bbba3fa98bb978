"""Imports run one way, and names and dependencies are declared once."""

import ast
import configparser
import re
import sys
from collections import Counter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "bbp"
FOUNDATIONS = {"inputs", "engine", "store", "stats", "core"}
JOBS = {"measure", "live", "prune", "analyses"}
MAY_IMPORT = {
    "core": set(),
    "inputs": {"core"},
    "engine": {"core"},
    "store": {"core"},
    "stats": {"core"},
    "analyses": {"store", "stats", "core"},
    "measure": FOUNDATIONS,
    "live": {"measure", "analyses", *FOUNDATIONS},
    "prune": {"measure", "analyses", *FOUNDATIONS},
    "cli": JOBS | FOUNDATIONS,
    "public": {"cli", *JOBS, *FOUNDATIONS},
}
WITH_TORCH = {"engine", "inputs", "measure", "live", "prune"}
ONLY_IN = {"torch": WITH_TORCH, "triton": {"engine"}, "sqlite3": {"store"}, "sqlite_utils": {"store"}}


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


SOURCES = {module_name(path): path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}


def layer(module):
    name = module.split(".")[1] if "." in module else "public"
    return name if name in MAY_IMPORT else "public"


def imported(source):
    """Also those inside functions and under TYPE_CHECKING. Every module may read bbp's version."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            for name in (f"{node.module}.{alias.name}" for alias in node.names if alias.name != "__version__"):
                yield name if name in SOURCES else node.module


def forbidden(module, source):
    own = layer(module)
    for other in imported(source):
        top = other.split(".")[0]
        if own not in ONLY_IN.get(top, {own}) or (top == "bbp" and layer(other) not in {own, *MAY_IMPORT[own]}):
            yield f"{module} imports {other}"


def test_each_package_imports_only_those_below_it():
    assert [fault for module, source in SOURCES.items() for fault in forbidden(module, source)] == []


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("bbp.engine.passes.sweep", "def f():\n    from bbp.inputs import study"),
        ("bbp.core.windows", "from bbp.errors import BbpError"),
        ("bbp.analyses.runner", "import torch.nn"),
    ],
)
def test_the_rule_can_fail(module, source):
    assert len(list(forbidden(module, source))) == 1


def test_no_two_modules_import_each_other_even_by_way_of_others():
    remaining = {module: set(imported(source)) & SOURCES.keys() - {module} for module, source in SOURCES.items()}
    while leaves := [module for module, others in remaining.items() if not others & remaining.keys()]:
        for module in leaves:
            del remaining[module]
    assert sorted(remaining) == []


def test_only_the_store_has_sql():
    sql = re.compile(r"\b(SELECT .* FROM|INSERT INTO|DELETE FROM|UPDATE \w+ SET|PRAGMA)\b")
    assert [module for module, source in SOURCES.items() if layer(module) != "store" and sql.search(source)] == []


def test_each_type_has_a_name_of_its_own():
    classes = [x for source in SOURCES.values() for x in ast.walk(ast.parse(source)) if isinstance(x, ast.ClassDef)]
    aliases = [name for source in SOURCES.values() for name in re.findall(r"^(_?[A-Z][a-z]\w*) = ", source, re.M)]
    names = Counter(name.lstrip("_") for name in [*(x.name for x in classes), *aliases])
    assert [name for name, count in names.items() if count > 1] == []


def test_every_library_that_is_imported_is_declared():
    setup = configparser.ConfigParser()
    setup.read(PACKAGE.parent / "setup.cfg")
    declared = setup["options"]["install_requires"] + "".join(
        setup["options.extras_require"][x] for x in ("arrow", "peft", "harness", "trl")
    )
    libraries = {other.split(".")[0] for source in SOURCES.values() for other in imported(source)}
    libraries -= {*sys.stdlib_module_names, "bbp", "triton"}  # Triton comes with torch, where it exists at all
    packages = {{"PIL": "pillow"}.get(name, name).replace("_", "-") for name in libraries}
    assert packages == set(re.findall(r"([\w-]+)>=", declared))


def test_public_functions_describe_every_argument():
    for module in ("bbp.analyse", "bbp.evaluate", "bbp.training"):
        for function in ast.parse(SOURCES[module]).body:
            if isinstance(function, ast.FunctionDef) and not function.name.startswith("_"):
                arguments = [x.arg for x in ast.walk(function.args) if isinstance(x, ast.arg)]
                assert re.findall(r"^    ([a-z]\w*): ", ast.get_docstring(function), re.M) == arguments
