"""Fingerprints of users' source code. Built-in methods declare a `version` instead."""

import ast
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType
from typing import Any

import xxhash

LIBRARY_DIRECTORIES = [
    Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")
]


def fingerprint_code(definitions: Iterable[Any]) -> str:
    """Hash the source files of `definitions`, and the user's files that they import."""
    hashes_by_module: dict[str, str] = {}

    def visit_module(module_name: str, is_imported: bool) -> None:
        package = module_name.partition(".")[0]
        if (
            module_name in hashes_by_module
            or package in ("gcdbench", "torch")
            or (is_imported and _is_library(package))
        ):
            return
        if (path := _find_source_file(module_name)) is None:
            return
        hashes_by_module[module_name] = xxhash.xxh3_64_hexdigest(path.read_bytes())
        if not _is_library(module_name):
            for imported_name in _iterate_imports(module_name, path):
                visit_module(imported_name, is_imported=True)

    for definition in definitions:
        visit_module(definition.__module__, is_imported=False)
        if _find_source_file(definition.__module__) is None:  # as in a notebook
            hashes_by_module[definition.__qualname__] = repr(list_bytecodes(definition))
    if not hashes_by_module:
        return ""
    return xxhash.xxh3_64_hexdigest(repr(sorted(hashes_by_module.items())).encode())


def list_bytecodes(definition: Any) -> list[tuple]:
    """List the bytecode of a function, or of a class's methods that have no source file."""
    base_classes = [
        base
        for base in getattr(definition, "__mro__", ())
        if not _find_source_file(base.__module__)
    ]
    members = [definition, *(member for base in base_classes for member in vars(base).values())]
    functions = (getattr(member, "fget", member) for member in members)
    return [
        _flatten_code(function.__code__) for function in functions if inspect.isfunction(function)
    ]


def _flatten_code(code: CodeType) -> tuple:
    constants = (
        _flatten_code(constant) if isinstance(constant, CodeType) else constant
        for constant in code.co_consts
    )
    return code.co_code, code.co_names, *constants


def _find_source_file(module_name: str) -> Path | None:
    """Locate `module_name` without importing it, which could be slow or have side effects."""
    file_path = getattr(sys.modules.get(module_name), "__file__", None)
    if not file_path:
        package, *submodule_names = module_name.split(".")
        with suppress(ValueError):  # as for the __main__ of a notebook
            spec = find_spec(package)
            for submodule_name in submodule_names:
                spec = spec and PathFinder.find_spec(
                    submodule_name, spec.submodule_search_locations or []
                )
            file_path = spec and spec.origin
    return Path(file_path).resolve() if file_path and Path(file_path).is_file() else None


def _is_library(module_name: str) -> bool:
    if (path := _find_source_file(module_name)) is None:
        return False
    return "site-packages" in path.parts or any(map(path.is_relative_to, LIBRARY_DIRECTORIES))


def _iterate_imports(module_name: str, path: Path) -> Iterator[str]:
    """Yield the modules that define the globals of `module_name` or that `path` may import."""
    for value in list(getattr(sys.modules.get(module_name), "__dict__", {}).values()):
        if inspect.ismodule(value) or inspect.isclass(value) or inspect.isfunction(value):
            yield value.__name__ if inspect.ismodule(value) else value.__module__ or module_name
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # compiled, or named but never imported
        return
    package = module_name if path.stem == "__init__" else module_name.rpartition(".")[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import outside a package
                source_module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (
                    source_module,
                    *(f"{source_module}.{alias.name}" for alias in node.names),
                )
