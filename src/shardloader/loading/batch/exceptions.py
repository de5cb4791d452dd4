"""Bring an exception from a worker to the training process as its own type."""

from __future__ import annotations

import pickle
import traceback
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from shardloader.errors import WorkerError


class _Verbatim(str):
    """KeyError prints the repr of its argument, which would put a traceback on one line."""

    def __repr__(self) -> str:
        return str(self)


def noted(error: Exception, when: str) -> BaseException:
    """`error`, or a stand-in for it, whose text also says when it was raised.

    Python's own notes would not show in str(error).
    """
    note = f"(raised {when})"
    reworded: BaseException
    if isinstance(error, StopIteration):  # It would end the user's loop without a word.
        reworded = RuntimeError(f"The dataset raised StopIteration.\n{note}")
    else:
        reworded = _with_text(error, f"{error}\n{note}".strip())
    if reworded is not error:
        reworded.__cause__ = error
    return reworded


def subclass_saying(text: str, kind: type[BaseException], *other_bases: type) -> Any:
    """A type that passes for `kind` in a traceback, and whose str() is `text`."""
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, (kind, *other_bases), {"__str__": lambda _: text, **names})


def _with_text(error: BaseException, text: str) -> BaseException:
    arguments = error.args
    with suppress(Exception):
        if isinstance(error, OSError) and error.strerror:
            error.strerror = text.removeprefix(f"[Errno {error.errno}] ")
        else:
            error.args = (_Verbatim(text),)
        if text.splitlines()[-1] in str(error):
            return error
    # The type words its own text, so only a subclass can say more.
    error.args = arguments
    try:
        subclass = subclass_saying(text, type(error))
        subclass._is_reworded = True
        twin: BaseException = subclass.__new__(subclass, *arguments)
    except Exception:  # It forbids that. Keep the type, and let the traceback carry the text.
        error.__cause__ = WorkerError(text)
        return error
    with suppress(Exception):
        subclass.__init__(twin, *arguments)  # Built-in types keep attributes outside __dict__.
    vars(twin).update(vars(error))
    return twin.with_traceback(error.__traceback__)


@dataclass(frozen=True)
class Failure:
    """Always picklable, whatever the exception holds."""

    message: str
    trace: str
    worker: int
    lineage: list[tuple[str, str]]  # Module and name of its type, then of each base.
    whole: bytes | None
    attributes: dict[str, bytes | None]

    @classmethod
    def capture(cls, error: BaseException, worker: int) -> Failure:
        # Where `noted` had to make a subclass, only the original can be pickled.
        origin = (hasattr(error, "_is_reworded") and error.__cause__) or error
        trace = "".join(traceback.format_exception(origin))
        return cls(
            str(error),
            trace,
            worker,
            [(kind.__module__, kind.__qualname__) for kind in type(error).__mro__],
            _dumps(origin),
            {name: _dumps(value) for name, value in vars(error).items()},
        )

    def rebuild(self) -> BaseException:
        text = f"{self.message}\n\nIn worker {self.worker}:\n{self.trace.rstrip()}"
        return _with_text(self.original(), text)

    def original(self) -> BaseException:
        error = _loads(self.whole)
        return error if isinstance(error, BaseException) else self._without_constructor()

    def _without_constructor(self) -> BaseException:
        attributes = {name: _loads(value) for name, value in self.attributes.items()}
        for module, name in self.lineage:
            kind = _exception_type(module, name)
            if kind and (kind is not Exception or len(self.lineage) == len(kind.__mro__)):
                with suppress(Exception):
                    error = kind.__new__(kind)
                    vars(error).update(attributes)
                    return error
        return WorkerError()


def _exception_type(module: str, name: str) -> type[BaseException] | None:
    """Searched among subclasses, which also finds a class defined inside a function."""
    module = "__main__" if module == "__mp_main__" else module
    with suppress(Exception):
        import_module(module)
    kinds: list[type[BaseException]] = [Exception]
    for kind in kinds:  # The list grows while it is walked.
        if (kind.__module__, kind.__qualname__) == (module, name):
            return kind
        kinds += reversed(type.__subclasses__(kind))
    return None


def _dumps(value: object) -> bytes | None:
    try:
        return pickle.dumps(value)
    except Exception:
        return None


def _loads(data: bytes | None) -> Any:
    try:
        return pickle.loads(data) if data else None
    except Exception:
        return None
