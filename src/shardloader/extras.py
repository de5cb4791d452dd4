"""Dependencies that are missing or unfit, and the commands that mend that."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module, metadata
from types import ModuleType

from shardloader.errors import MissingExtra, ShardLoaderError

# The extras of pyproject.toml. A test keeps the two the same.
PACKAGES = {
    "accelerate": ["accelerate>=1.6"],
    "augment": ["numba>=0.68"],
    "azure": ["adlfs>=2024.7"],
    "dask": ["distributed>=2024.1"],
    "dicom": ["imagecodecs>=2024.6.1", "pydicom>=3.0.1", "pylibjpeg>=2", "pylibjpeg-openjpeg>=2.2"],
    "excel": ["openpyxl>=3.1"],
    "gcs": ["gcsfs>=2025.3.2"],
    "http": ["aiohttp>=3.9.2"],
    "nrrd": ["pynrrd>=1.0"],
    "numpy1": ["numpy<2", "pyarrow<26"],
    "resample": ["scipy>=1.11.1"],
    "s3": ["s3fs>=2025.3.2"],
    "tiff": ["imagecodecs>=2024.6.1"],
}
# Their newer releases may need NumPy 2. pip goes back to an older one only if it is named.
_BUILT_ON_NUMPY = (
    "h5py",
    "imagecodecs",
    "nibabel",
    "numba",
    "pylibjpeg-openjpeg",
    "scipy",
    "simplejpeg",
    "tifffile",
)


class NumpyRefused(ShardLoaderError, ImportError):
    """A dependency is too new for the NumPy 1 that is installed."""


def pip_install(*packages: str) -> str:
    """A command for any folder and any shell. It keeps NumPy 1, without which Ascend's CANN fails.

    It names the packages themselves. This project is not on PyPI, so `shardloader[extra]` could
    fetch somebody else's.
    """
    kept = ["numpy<2"] if _numpy_1() else []
    return "pip install " + " ".join(f'"{one}"' for one in dict.fromkeys([*packages, *kept]))


def how_to_install(extra: str) -> str:
    """A sentence that ends in a command."""
    return f"To install the {extra} extra, run: {pip_install(*PACKAGES[extra])}"


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise MissingExtra naming the command that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        missing = MissingExtra(
            f"{module.partition('.')[0]} is needed but cannot be imported ({error}). "
            + how_to_install(extra)
        )
        missing.extra = extra
        raise missing from None


def extra_behind(error: BaseException | None) -> str:
    """The extra whose lack has led to this error, or else nothing."""
    while error is not None and not isinstance(error, MissingExtra):
        error = error.__cause__ or error.__context__
    return error.extra if error else ""


@contextmanager
def explaining_numpy_1() -> Iterator[None]:
    """Around imports. If a package refuses NumPy 1, say how to get releases that accept it."""
    try:
        yield
    except ImportError as error:
        is_refusal = not isinstance(error, ModuleNotFoundError | NumpyRefused)
        if not (is_refusal and "numpy" in str(error).lower() and (version := _numpy_1())):
            raise
        installed = [name for name in _BUILT_ON_NUMPY if any(metadata.distributions(name=name))]
        raise NumpyRefused(
            f"A package that shardloader needs is too new for NumPy {version} ({error}). If "
            "nothing else needs NumPy 1, you can upgrade NumPy. To keep it, as Ascend's CANN "
            f"requires, run: {pip_install(*PACKAGES['numpy1'], *installed)}"
        ) from error


def _numpy_1() -> str | None:
    """NumPy's version, if it is older than 2."""
    import numpy  # Not at the top, since `shardloader run` does without it.

    return numpy.__version__ if numpy.__version__.startswith("1.") else None
