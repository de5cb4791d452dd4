"""`shardloader run` puts this folder on PYTHONPATH, so every Python under it starts here.

It may be any Python from 3.7 on, and one without shardloader. So this file imports next to nothing.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class _TorchFinder:
    """Lets the other finders find torch, and patches it once it has been imported."""

    _is_searching = False

    def find_spec(self, name: str, path: None = None, target: None = None) -> ModuleSpec | None:
        if name != "torch" or self._is_searching:
            return None
        from importlib.util import find_spec

        self._is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == "torch":
                _patch()

        spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _patch() -> None:
    try:
        from shardloader import patch_dataloader
    except ImportError as error:
        import warnings

        warnings.warn(
            f"shardloader leaves the DataLoaders of {sys.executable} to torch: {error}. Install "
            "shardloader for that Python too.",
            RuntimeWarning,
            stacklevel=1,
        )
    else:
        patch_dataloader()


def _run_the_users_own() -> None:
    """Python imports only the first sitecustomize on the path, and this one hides any other."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    if "torch" in sys.modules:
        _patch()
    else:
        sys.meta_path.insert(0, _TorchFinder())  # type: ignore[arg-type]
    _run_the_users_own()
