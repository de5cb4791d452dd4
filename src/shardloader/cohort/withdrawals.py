"""Who was removed from a folder, remembered by digests so that no name stays behind."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from shardloader.sources.layouts import words

Scope = Literal["alone", "with subject"]
# A sample's key, source and digest of files. Any of them may be None.
MatchKeys = Sequence[object]

_DIGEST = re.compile(rb'"(withdrawn:[0-9a-f]{32})"')


@dataclass(frozen=True)
class Withdrawals:
    """Each digest is of a kind and a value. The kinds are "subject" for a subject's name, "clue"
    for its ids, and "key", "source" and "files" for one sample. A sample that was removed with its
    subject also stands for that subject, whose ids may change.
    """

    digests: frozenset[str] = frozenset()

    @classmethod
    def named_in(cls, manifest: bytes) -> Withdrawals:
        """Found without parsing, so that they outlive damage to the rest of the manifest."""
        return cls(frozenset(digest.decode() for digest in _DIGEST.findall(manifest)))

    def __bool__(self) -> bool:
        return bool(self.digests)

    def adding(self, kind: str, values: Iterable[object]) -> Withdrawals:
        digests = {_digest(kind, value) for value in values if value is not None}
        return Withdrawals(self.digests | digests)

    def has(self, kind: str, *values: object) -> bool:
        return bool(self.digests) and any(
            _digest(kind, value) in self.digests for value in values if value is not None
        )

    def adding_samples(self, scope: Scope, samples: Iterable[MatchKeys]) -> Withdrawals:
        digests = {digest for sample in samples for digest in _sample_digests(scope, sample)}
        return Withdrawals(self.digests | digests)

    def has_sample(self, scope: Scope, *sample: object) -> bool:
        return not self.digests.isdisjoint(_sample_digests(scope, sample))

    def mentioned_in(self, key: str) -> bool:
        """For a file that never became a sample, and so has nothing but its name."""
        if not self.digests:
            return False
        subject = words.subject_in(key)
        return (
            self.has("key", key)
            or self.has("source", key)
            or self.has("clue", subject)
            or self.has("subject", subject, *key.split("/"))
        )


def _sample_digests(scope: Scope, sample: MatchKeys) -> list[str]:
    prefix = "" if scope == "alone" else "subject's "
    pairs = zip(("key", "source", "files"), sample, strict=True)
    return [_digest(prefix + kind, value) for kind, value in pairs if value is not None]


def _digest(kind: str, value: object) -> str:
    return "withdrawn:" + anonymous(kind, value)


def anonymous(kind: str, value: object) -> str:
    text = f"{kind}/{value}".encode(errors="backslashreplace")
    return hashlib.blake2b(text, digest_size=16).hexdigest()
