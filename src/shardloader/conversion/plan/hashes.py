"""Digests that tell whether an earlier run had the same inputs."""

from __future__ import annotations

import dis
import hashlib
import importlib.util
import io
import json
import pickle
import site
import sys
import sysconfig
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from shardloader.conversion.run.task import Transform

_LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
)


def digest(document: object) -> str:
    return _hash(json.dumps(document, default=str).encode())


def transform_digest(transform: Transform | None) -> str | None:
    """Covers the user's own code and the values it holds. None if they cannot be described."""
    buffer = io.BytesIO()
    try:
        _CodePickler(buffer).dump(transform)
    except Exception:  # Pickling runs arbitrary code. Unknown simply counts as changed.
        return None
    return _hash(buffer.getvalue())


def _hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


class _CodePickler(pickle.Pickler):
    """Spells out the user's functions, classes and modules, which pickle would only name.

    The result is never loaded.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=4)
        self._described: set[int] = set()

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            code = (value.co_code, value.co_consts, value.co_names)
            return (*code, sources) if (sources := _imported_sources(value)) else code
        if isinstance(value, set | frozenset):  # Their order differs between runs.
            return sorted(map(repr, value))
        if isinstance(value, PurePath) and sys.version_info >= (3, 13):
            return str(value)  # From here on, pickle shows how a path was put together.
        if isinstance(value, ModuleType):
            name, is_library = value.__name__, _is_installed(value.__name__)
        elif isinstance(value, FunctionType | type):
            name = f"{value.__module__}.{value.__qualname__}"
            is_library = _is_installed(value.__module__) and "<locals>" not in name
        else:
            return None
        if is_library or id(value) in self._described:
            return name
        self._described.add(id(value))
        if isinstance(value, ModuleType):
            # The file covers what cannot be pickled; the members, what was set after importing.
            return name, _sources([(name, "")]), _members(value)
        if isinstance(value, type):
            return value.__bases__, _members(value)
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        used = [value.__globals__.get(name) for name in _names(value.__code__)]
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells, used


def _members(owner: ModuleType | type) -> list[Any]:
    """Its code and its plain values. A private container is more likely a cache than a setting."""
    members: list[Any] = []
    for name, member in vars(owner).items():
        if name.startswith("__annotate"):  # Python 3.14's. It holds what cannot be pickled.
            continue
        if isinstance(member, staticmethod | classmethod):
            members.append(member.__func__)
        elif isinstance(member, property):
            members.append(member.fget)
        elif isinstance(member, FunctionType):
            members.append(member)
        elif name.startswith("_"):
            if isinstance(member, int | float | str) and not name.startswith("__"):
                members.append(member)
        elif isinstance(member, int | float | str | tuple | list | dict | type | ModuleType):
            members.append(member)
    return members


def _imported_sources(code: CodeType) -> list[bytes]:
    """For the imports inside a function, which have not run yet."""
    return _sources(_imports(code, ""))


def _sources(modules: list[tuple[str, str]]) -> list[bytes]:
    """The files of the user's modules, and of the user's modules that they import in turn.

    Each module comes with the package that a relative name starts from. Nothing is imported.
    """
    found: dict[str, bytes] = {}
    while modules:
        name, package = modules.pop()
        path: list[str] = []
        try:
            parts = importlib.util.resolve_name(name, package).split(".")
        except ImportError:
            continue
        for depth in range(1, len(parts) + 1):
            spec = PathFinder.find_spec(".".join(parts[:depth]), path) if path else _top(parts[0])
            if spec is None or _is_library(spec.name, spec.origin):
                break
            if spec.origin and spec.name not in found:
                found[spec.name] = text = Path(spec.origin).read_bytes()
                if spec.origin.endswith(".py"):
                    modules += _imports(compile(text, spec.origin, "exec"), spec.parent or "")
            if not (path := list(spec.submodule_search_locations or ())):
                break
    return [found[name] for name in sorted(found)]


def _top(name: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(name)
    except ValueError:  # Such as __main__, whose functions are described one by one.
        return None


def _imports(code: CodeType, package: str) -> list[tuple[str, str]]:
    """Every name that the code may import: `from a import b` gives both a and a.b."""
    modules, constants = [], [0, None]
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            constants = [constants[1], instruction.argval]
        elif instruction.opname == "IMPORT_NAME":
            level: Any = constants[0]
            members: Any = constants[1] or ()
            name = "." * level + instruction.argval
            joint = "." if instruction.argval else ""
            modules += [(one, package) for one in (name, *(name + joint + m for m in members))]
    inner = (const for const in code.co_consts if isinstance(const, CodeType))
    return modules + [module for const in inner for module in _imports(const, package)]


def _is_installed(module_name: str) -> bool:
    module = sys.modules.get(module_name)
    file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    return _is_library(module_name, file) if file else module_name != "__main__"


def _is_library(module_name: str, file: str | None) -> bool:
    """A folder without __init__.py has no file, and may hold the user's modules."""
    if module_name.partition(".")[0] == "shardloader" or file in ("built-in", "frozen"):
        return True
    return file is not None and file.startswith(_LIBRARY_FOLDERS)


def _names(code: CodeType) -> list[str]:
    inner = (const for const in code.co_consts if isinstance(const, CodeType))
    return [*code.co_names, *(name for const in inner for name in _names(const))]
