"""The imports between packages follow the diagram in docs/architecture.md."""

import ast
import re
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

from support import ROOT

PACKAGE_DIRECTORY = ROOT / "tinygpt"
CLI_MODULES = {"__init__", "__main__", "cli", "commands", "diagnostics"}
SHARED_NODE = "top-level modules"


def read_allowed_imports():
    """Map each node of the diagram to the nodes that it can reach. A cycle raises CycleError."""
    diagram = (ROOT / "docs/architecture.md").read_text().partition("```mermaid")[2].partition("```")[0]
    edges = defaultdict(set)
    for source, targets in re.findall(r"(\w+) --> (.+)", re.sub(r"\[.*?\]", "", diagram)):
        edges[source].update(targets.split(" & "))
    reachable = {}
    for node in TopologicalSorter(edges).static_order():
        reachable[node] = {node, SHARED_NODE}.union(*(reachable[target] for target in edges[node]))
    return reachable | {SHARED_NODE: {SHARED_NODE}}


def get_diagram_node(module_name):
    """Return None for a module of another library."""
    match module_name.split("."):
        case ["modeling_tinygpt" | "configuration_tinygpt", *_]:
            return "network"
        case ["tinygpt", name, *_] if (PACKAGE_DIRECTORY / name).is_dir() and name not in CLI_MODULES:
            return name
        case ["tinygpt", name, *_] if (PACKAGE_DIRECTORY / f"{name}.py").is_file() and name not in CLI_MODULES:
            return SHARED_NODE
        case ["tinygpt", *_]:
            return "cli"
    return None


def iter_imported_names(file: Path):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_follow_the_package_diagram():
    allowed_imports = read_allowed_imports()
    violations = []
    for file in PACKAGE_DIRECTORY.rglob("*.py"):
        module_name = ".".join(file.relative_to(ROOT).with_suffix("").parts)
        allowed_nodes = allowed_imports[get_diagram_node(module_name)] | {None}
        violations += [
            f"{module_name} imports {name}"
            for name in iter_imported_names(file)
            if get_diagram_node(name) not in allowed_nodes
        ]
    assert violations == []
