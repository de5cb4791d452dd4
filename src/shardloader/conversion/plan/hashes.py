"""Digests that tell whether an earlier run had the same inputs."""

from __future__ import annotations

import copy
import dis
import functools
import hashlib
import importlib.util
import io
import json
import logging
import pickle
import re
import site
import sys
import sysconfig
import threading
import types
from collections import namedtuple
from collections.abc import Iterator, Mapping
from enum import EnumMeta
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

_LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
)
# Members that hold no setting, or that Python derives from the others.
_INERT_TYPES = (
    type(None),
    logging.Logger,
    type(threading.Lock()),
    type(threading.RLock()),
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    type(vars(namedtuple("Row", "cell"))["cell"]),
)
_DERIVED = re.compile(r"_abc_impl|_fields|_field_defaults|_[^_]\w*[^_]_")
_CACHE = re.compile(r"_\w*(cache|memo)", re.IGNORECASE)
# With these, code can reach any member of a module, or anything at all.
_LOOKUPS = {"getattr", "vars", "__dict__", "attrgetter"}
_OPAQUE_BUILTINS = {"eval", "exec", "globals", "__import__"}


def digest(document: object) -> str:
    return _hash(json.dumps(document, default=str).encode())


def transform_digest(transform: object) -> str | None:
    """Covers the user's own code and the values it holds. None if they cannot be described."""
    buffer = io.BytesIO()
    try:
        _CodePickler(buffer).describe(transform)
    except Exception:  # Pickling runs arbitrary code. Unknown simply counts as changed.
        return None
    return _hash(buffer.getvalue())


def _hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


class _CodePickler(pickle.Pickler):
    """Spells out the user's functions, classes and modules, which pickle would only name.

    The result is never loaded. Its digest is stored, so the bytes for code and plain values must
    stay as they are. Every other member follows them, if there is any.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=4)
        self._described: set[int] = set()
        self._mentioned: set[str] = set()
        self._used_globals: set[tuple[int, str]] = set()
        self._waiting: list[tuple[object, str, Any]] = []  # Owner, name and member.

    def describe(self, value: object) -> None:
        self.dump(value)
        while due := [entry for entry in self._waiting if self._counts(*entry[:2])]:
            self._waiting = [entry for entry in self._waiting if not self._counts(*entry[:2])]
            self.dump([(name, member) for _, name, member in due])

    def _counts(self, owner: object, name: str) -> bool:
        """A module holds much else, so its members count only if some code may read them."""
        if not isinstance(owner, ModuleType):
            return True
        is_covered = (id(vars(owner)), name) in self._used_globals
        return not is_covered and not self._mentioned.isdisjoint({name, *_LOOKUPS})

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            _require_plain_names(value)
            self._mentioned.update(value.co_names)
            code = (value.co_code, value.co_consts, value.co_names)
            return (*code, sources) if (sources := _imported_sources(value)) else code
        if isinstance(value, ModuleType | FunctionType | type):
            return self._definition(value)
        return _stand_in(value)

    def reducer_override(self, value: Any) -> Any:
        """Leaves out what a cached_property has kept, unless it would now give something else."""
        kept = [
            name
            for base in type(value).__mro__
            for name, member in vars(base).items()
            if isinstance(member, functools.cached_property)
            and name in vars(value)
            and transform_digest(member.func(value)) == transform_digest(vars(value)[name])
        ]
        if not kept:
            return NotImplemented
        fresh = copy.copy(value)
        object.__setattr__(
            fresh, "__dict__", {n: v for n, v in vars(value).items() if n not in kept}
        )
        return fresh.__reduce_ex__(4)

    def _definition(self, value: ModuleType | FunctionType | type) -> Any:
        is_module = isinstance(value, ModuleType)
        name = value.__name__ if is_module else f"{value.__module__}.{value.__qualname__}"
        if not _is_users(value) or id(value) in self._described:
            return name
        self._described.add(id(value))
        self._waiting += [(value, *member) for member in _other_members(value)]
        if isinstance(value, ModuleType):
            # The file covers what cannot be pickled; the members, what was set after importing.
            return name, _sources([(name, "")]), _plain_members(value)
        if isinstance(value, type):
            return value.__bases__, _plain_members(value)
        names = _names(value.__code__)
        self._used_globals.update((id(value.__globals__), name) for name in names)
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        used = [value.__globals__.get(name) for name in names]
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells, used


def _stand_in(value: Any) -> Any:
    """For a value that pickle would refuse, only name, or write differently in each run."""
    if isinstance(value, set | frozenset):
        return sorted(map(_as_text, value))
    if isinstance(value, PurePath) and sys.version_info >= (3, 13):
        return str(value)  # From here on, pickle shows how a path was put together.
    if isinstance(value, types.MappingProxyType):
        return dict(value)
    if isinstance(value, functools.cached_property):
        return "cached", value.func
    if isinstance(value, functools._lru_cache_wrapper) and _is_users(value):
        return "cached", value.__wrapped__
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        data = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        return type(value), vars(value), str(value.dtype), tuple(value.shape), _hash(data.tobytes())
    return None


def _as_text(member: object) -> str:
    """The repr of an object of the user's, or of a function, does not show all that it is."""
    parts = member if isinstance(member, tuple) else [member]
    if not any(_is_users(type(part)) or (callable(part) and _is_users(part)) for part in parts):
        return repr(member)
    if text := transform_digest(member):
        return text
    raise pickle.PicklingError(f"{member!r} cannot be described")


def _require_plain_names(code: CodeType) -> None:
    loaded = {one.argval for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL"}
    if loaded & _OPAQUE_BUILTINS or "import_module" in code.co_names:
        raise pickle.PicklingError(f"only running {code.co_name} would tell what it uses")


def _is_plain(name: str, member: object) -> bool:
    if isinstance(member, staticmethod | classmethod | property | FunctionType):
        return not name.startswith("__annotate")  # Python 3.14's. It cannot be pickled.
    if name.startswith("_"):
        return isinstance(member, int | float | str) and not name.startswith("__")
    return isinstance(member, int | float | str | tuple | list | dict | type | ModuleType)


def _plain_members(owner: ModuleType | type) -> list[Any]:
    members = [member for name, member in vars(owner).items() if _is_plain(name, member)]
    members = [one.fget if isinstance(one, property) else one for one in members]
    return [one.__func__ if isinstance(one, staticmethod | classmethod) else one for one in members]


def _other_members(owner: ModuleType | FunctionType | type) -> Iterator[tuple[str, Any]]:
    members: Mapping[str, Any] = vars(owner)
    if isinstance(owner, EnumMeta):
        members = {**members, **owner.__members__}
    if _is_users(type(owner)):
        yield "metaclass", type(owner)
    for name, member in members.items():
        is_covered = _is_plain(name, member) and not isinstance(owner, FunctionType)
        if isinstance(member, property) and member.fset:
            yield name, member.fset
        elif not (is_covered or _is_inert(name, member)):
            yield name, member


def _is_inert(name: str, member: object) -> bool:
    if name.startswith("__") and name.endswith("__"):
        is_method = callable(member) or isinstance(member, functools.partialmethod)
        is_pythons = name.startswith(("__annotate", "__wrapped")) or hasattr(member, "__objclass__")
        return is_pythons or not is_method
    is_cache = isinstance(member, dict) and _CACHE.fullmatch(name)
    return bool(is_cache or isinstance(member, _INERT_TYPES) or _DERIVED.fullmatch(name))


def _is_users(value: Any) -> bool:
    """Whether it may change without an installation: a module, or what a module defines."""
    if isinstance(value, ModuleType):
        return not _is_installed(value.__name__)
    modules = [getattr(value, "__module__", "builtins")]
    if isinstance(value, FunctionType) and hasattr(value, "__wrapped__"):
        modules.append(value.__globals__.get("__name__"))  # It has taken another's name.
    is_local = "<locals>" in getattr(value, "__qualname__", "")
    return is_local or not all(_is_installed(str(name)) for name in modules)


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
    if file:
        return _is_library(module_name, file)
    if package := module_name.rpartition(".")[0]:
        return _is_installed(package)
    return module_name in sys.stdlib_module_names or module_name.startswith("namedtuple_")


def _is_library(module_name: str, file: str | None) -> bool:
    """A folder without __init__.py has no file, and may hold the user's modules."""
    if module_name.partition(".")[0] == "shardloader" or file in ("built-in", "frozen"):
        return True
    return file is not None and file.startswith(_LIBRARY_FOLDERS)


def _names(code: CodeType) -> list[str]:
    inner = (const for const in code.co_consts if isinstance(const, CodeType))
    return [*code.co_names, *(name for const in inner for name in _names(const))]
