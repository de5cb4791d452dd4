"""Keep credentials out of messages. A server or a client library may quote them in an error."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

_HARMLESS_OPTION = re.compile(r"region|account_name|project|profile|addressing_style")
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE|GCS|FSSPEC)_.*(KEY|SECRET|TOKEN|STRING|PASSWORD)")
_SHORTEST_SECRET = 4
# Before the host, Azure names the container. Anything else there is a user, a password or a token.
_USER = re.compile(r"(?<!abfs)(?<!abfss)(?<!az)://[^/\s]*@|://[^/\s:]*:[^\s]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?\S*")
_LABELLED = re.compile(r"(?i)((?:authorization|credential|signature|token)['\"]?[=:]|bearer ).*")
# A role's keys are in no option. They show as long runs of capitals, small letters and digits.
_OPAQUE = re.compile(r"(?=[\w+/=.-]*\d)(?=[\w+/=.-]*[a-z][A-Z])[\w+/=.-]{40,}|\bA[KS]IA\w{16}\b")


def holds_credentials(url: str) -> bool:
    return without_credentials(url) != url


def without_credentials(text: str) -> str:
    """Cut the user, the password and the query from each URL in `text`."""
    return _QUERY.sub(r"\1", _USER.sub("://", text))


def redacted(text: str, storage_options: Mapping[str, Any]) -> str:
    """`text` without anything that is, or might be, a credential."""
    secrets = [value for name, value in os.environ.items() if _SECRET_VARIABLE.match(name)]
    for secret in sorted([*secrets, *_texts(storage_options)], key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return _OPAQUE.sub("***", _LABELLED.sub(r"\1***", without_credentials(text)))


def _texts(value: object) -> Iterator[str]:
    """Every text among some options, apart from those known to be no secret."""
    if isinstance(value, Mapping):
        for name, member in value.items():
            is_endpoint = name == "endpoint_url" and not holds_credentials(str(member))
            if not (is_endpoint or _HARMLESS_OPTION.match(str(name))):
                yield from _texts(member)
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _texts(member)
    elif isinstance(value, str):
        yield value
        yield from re.findall(r"=([^;&]{8,})", value)  # The parts of a connection string.
