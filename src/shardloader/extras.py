"""Optional dependencies, and how to get them."""

from importlib import import_module
from types import ModuleType

from shardloader.errors import MissingExtra

# The extras of pyproject.toml. A test keeps the two the same.
PACKAGES = {
    "augment": ["numba>=0.68"],
    "azure": ["adlfs>=2024.7"],
    "dask": ["distributed>=2024.1"],
    "dicom": [
        "highdicom>=0.28",
        "imagecodecs>=2024.1",
        "pydicom>=3.0.1",
        "pyjpegls",
        "pylibjpeg",
        "pylibjpeg-openjpeg",
    ],
    "excel": ["openpyxl>=3.1"],
    "gcs": ["gcsfs>=2025.3.1"],
    "http": ["aiohttp>=3.9"],
    "nrrd": ["pynrrd>=1.0"],
    "resample": ["scipy>=1.11"],
    "s3": ["s3fs>=2025.3.1"],
    "tiff": ["imagecodecs>=2024.1"],
}


def how_to_install(extra: str) -> str:
    """A sentence that ends in a command, which works in any folder and any shell.

    It names the packages themselves. This project is not on PyPI, so `shardloader[extra]` could
    fetch somebody else's.
    """
    packages = " ".join(f'"{package}"' for package in PACKAGES[extra])
    return f"To install the {extra} extra, run: pip install {packages}"


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise SourceError naming the command that installs it."""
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
