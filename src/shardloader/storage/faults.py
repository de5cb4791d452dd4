"""What a client's error means: each has its own types, and many wrap the server's answer."""

import asyncio
import errno
import re
import socket
import ssl
from collections.abc import Iterator
from enum import Enum, auto

# Found in the names of errors, and in S3's codes.
_ABOUT_CREDENTIALS = re.compile("Credential|Authentication|Token|RefreshError")
_ASKS_FOR_PATIENCE = re.compile("Throttl|SlowDown|RequestTimeout|Communication|Digest|Incomplete")
_NETWORK_MODULES = ("aiohttp", "asyncio")
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504, 509, *range(520, 530))


class Fault(Enum):
    MISSING = auto()
    PAST_THE_END = auto()
    REFUSED = auto()
    WRONG = auto()  # The same request will always fail.
    PASSING = auto()
    SILENT = auto()
    # These two are mistakes in a store that has never answered, and outages in one that has.
    NO_CREDENTIALS = auto()
    NO_SUCH_HOST = auto()


def fault_of(causes: list[BaseException]) -> Fault:
    status = next(filter(None, map(_status, causes)), 0)
    names = " ".join(f"{type(cause).__name__} {_s3_code(cause)}" for cause in causes)
    if status == 401 or _ABOUT_CREDENTIALS.search(names):
        return Fault.NO_CREDENTIALS
    if status in _PASSING_STATUSES or _ASKS_FOR_PATIENCE.search(names):
        return Fault.PASSING
    if status >= 300:
        known = {403: Fault.REFUSED, 404: Fault.MISSING, 416: Fault.PAST_THE_END}
        return known.get(status, Fault.WRONG)
    if any(isinstance(one, socket.gaierror) and one.errno == socket.EAI_NONAME for one in causes):
        return Fault.NO_SUCH_HOST
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes):
        return Fault.WRONG
    if any(isinstance(cause, TimeoutError | asyncio.TimeoutError) for cause in causes):
        return Fault.SILENT
    error = causes[0]
    if isinstance(error, FileNotFoundError):
        return Fault.MISSING
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):  # gcsfs's 403.
        return Fault.REFUSED
    is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    is_mistake = isinstance(error, ValueError | TypeError | NotImplementedError)
    return Fault.WRONG if is_full or is_mistake or "Validation" in names else Fault.PASSING


def reason_of(causes: list[BaseException]) -> str:
    """In the server's words, if it gave any. They may hold credentials."""
    error = next(filter(_s3_code, causes), causes[0])  # s3fs drops the code.
    return f"{type(error).__name__}: {' '.join(str(error).split())}".removesuffix(": ")


def causes_of(
    error: BaseException | None, earlier: BaseException | None
) -> Iterator[BaseException]:
    """It and those behind it. `earlier` is what the user's code was handling, which is no cause."""
    cause = error and error.__cause__
    is_network = isinstance(cause, OSError) or type(cause).__module__.startswith(_NETWORK_MODULES)
    if isinstance(error, FileNotFoundError) and is_network:
        error = cause  # Over HTTP, fsspec reports every failure as a missing file.
    while error is not None and error is not earlier:
        yield error
        error = error.__cause__ or error.__context__


def _status(error: BaseException) -> int:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
    own = "code" if type(error).__module__.startswith("gcsfs") else "status"  # The latter: aiohttp.
    status = getattr(response, "status_code", None) or getattr(error, own, None)
    return status if isinstance(status, int) else 0


def _s3_code(error: BaseException) -> str:
    response = getattr(error, "response", None)
    return str(response.get("Error", {}).get("Code", "")) if isinstance(response, dict) else ""
