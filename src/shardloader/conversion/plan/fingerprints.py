"""Digests that tell whether an earlier run had the same inputs."""

from __future__ import annotations

import hashlib
import io
import json
import pickle
import sys
import sysconfig
from types import CodeType, FunctionType, ModuleType
from typing import Any

from shardloader.conversion.run.task import Transform

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def digest(document: object) -> str:
    return _hash(json.dumps(document, default=str).encode())


def transform_digest(transform: Transform | None) -> str | None:
    """Covers the user's own code and the values it holds. None if they cannot be described."""
    buffer = io.BytesIO()
    try:
        _CodePickler(buffer, protocol=4).dump(transform)
    except Exception:  # Pickling runs arbitrary code. Unknown simply counts as changed.
        return None
    return _hash(buffer.getvalue())


def _hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


class _CodePickler(pickle.Pickler):
    """Spells out the user's functions and classes, which pickle would only name. Never loaded."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, set | frozenset):  # Their order differs between runs.
            return sorted(map(repr, value))
        if not isinstance(value, FunctionType | type):
            return None
        name = f"{value.__module__}.{value.__qualname__}"
        described: set[int] = self.__dict__.setdefault("described", set())
        if id(value) in described or (_is_installed(value) and "<locals>" not in name):
            return name
        described.add(id(value))
        if isinstance(value, type):
            plain = (int, float, str, tuple, list, dict)
            members = vars(value).items()
            return value.__bases__, [
                member
                for key, member in members
                if isinstance(member, FunctionType) or (isinstance(member, plain) and key[0] != "_")
            ]
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        used = [value.__globals__.get(name) for name in _names(value.__code__)]
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells, used


def _is_installed(value: FunctionType | type) -> bool:
    file = getattr(sys.modules.get(value.__module__), "__file__", None)
    return file.startswith(_LIBRARY_FOLDERS) if file else value.__module__ != "__main__"


def _names(code: CodeType) -> list[str]:
    inner = (const for const in code.co_consts if isinstance(const, CodeType))
    return [*code.co_names, *(name for const in inner for name in _names(const))]
