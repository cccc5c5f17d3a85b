"""Fails if sibling modules of a crate import each other in a cycle.

A parent and its own children may use each other. A name that is imported through a re-export counts
as imported from the module that defines it. Tests are left out.

Usage: import_cycles.py SOURCE_FOLDER...
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from os.path import commonprefix
from pathlib import Path

ModulePath = tuple[str, ...]

COMMENT_OR_LITERAL = re.compile(r"""//.*|r(#+)"[\s\S]*?"\1|'\\?.'|"(?:\\[\s\S]|[^"\\])*\"""")
INLINE_TESTS = re.compile(r"^#\[cfg\(test\)\]\s*(?:pub\S* )?mod \w+ \{[\s\S]*?^\}", re.MULTILINE)
TEST_MODULE = re.compile(r"#\[cfg\(test\)\]\s*(?:pub\S* )?mod (\w+);")
USE = re.compile(r"\buse\s+([\w{][^;]*);")
QUALIFIED_PATH = re.compile(r"\b(?:crate|super)(?:::\w+)+")


@dataclass
class Module:
    """The paths that one source file names."""

    imports: dict[str, ModulePath] = field(default_factory=dict)
    paths: list[ModulePath] = field(default_factory=list)


def use_tree_leaves(tree: str) -> Iterator[tuple[str, ModulePath]]:
    """Yields the local name and the written path of each item that a `use` imports."""
    prefixes: list[ModulePath] = [()]
    for text, delimiter in re.findall(r"([^{},]*)([{},])", tree + ","):
        written, _, alias = text.partition(" as ")
        segments = re.findall(r"\w+", written)
        path = prefixes[-1] + tuple(segment for segment in segments if segment != "self")
        if delimiter == "{":
            prefixes.append(path)
        elif segments and path:
            yield alias.strip() or path[-1], path
        if delimiter == "}":
            prefixes.pop()


def read_crate(folder: Path) -> dict[ModulePath, Module]:
    """Reads every module under a crate's source folder, except those of its tests."""
    modules: dict[ModulePath, Module] = {}
    test_modules: list[ModulePath] = []
    for file in sorted(folder.rglob("*.rs")):
        parts = file.relative_to(folder).with_suffix("").parts
        name = parts[:-1] if parts[-1] == "mod" or parts in [("lib",), ("main",)] else parts
        code = INLINE_TESTS.sub("", COMMENT_OR_LITERAL.sub("", file.read_text(encoding="utf-8")))
        test_modules += [(*name, child) for child in TEST_MODULE.findall(code)]
        module = modules[name] = Module()
        for tree in USE.findall(code):
            module.imports.update(use_tree_leaves(tree))
        module.paths += module.imports.values()
        module.paths += [tuple(path.split("::")) for path in QUALIFIED_PATH.findall(code)]
    return {
        name: module
        for name, module in modules.items()
        if not any(name[: len(tests)] == tests for tests in test_modules)
    }


def defining_module(
    modules: dict[ModulePath, Module], start: ModulePath, path: ModulePath
) -> ModulePath:
    """Follows a path from `start`. A name from another crate leads no further than its importer."""
    here = start
    for segment in path:
        if segment == "crate":
            here = ()
        elif segment == "super":
            here = here[:-1]
        elif (*here, segment) in modules:
            here = (*here, segment)
        else:
            import_path = modules[here].imports.get(segment)
            if import_path is None or (here, import_path) == (start, path):
                break
            return defining_module(modules, here, import_path)
    return here


def find_cycles(modules: dict[ModulePath, Module]) -> Iterator[str]:
    """Describes one cycle among the children of each module that has any."""
    graphs: dict[ModulePath, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for name, module in modules.items():
        for path in module.paths:
            target = defining_module(modules, name, path)
            depth = len(commonprefix([name, target]))
            if depth < min(len(name), len(target)):
                evidence = f"{'::'.join(name)} uses {'::'.join(path)}"
                graphs[name[:depth]][name[depth]][target[depth]] = evidence
    for graph in graphs.values():
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            yield "; ".join(graph[user][used] for used, user in pairwise(error.args[1]))


def main() -> None:
    """Prints each cycle, and exits with 1 if there is one."""
    cycles = [
        f"{folder}: {cycle}"
        for folder in sys.argv[1:]
        for cycle in find_cycles(read_crate(Path(folder)))
    ]
    if cycles:
        sys.exit("\n".join(cycles))


if __name__ == "__main__":
    main()
