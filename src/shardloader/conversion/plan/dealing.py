"""Splits and folds for any source, keeping those that the output folder has already."""

from __future__ import annotations

from collections.abc import Sequence

from shardloader.conversion.cells import Row
from shardloader.conversion.plan.plan import Previous
from shardloader.conversion.previous_version import subject_ids_of
from shardloader.conversion.settings import ConversionSettings
from shardloader.sources.splits import Member, SplitRules, assign


class Dealer:
    """Earlier splits hold if they came from the same --split and --seed, and folds likewise."""

    def __init__(self, settings: ConversionSettings, previous: Previous) -> None:
        self._rules = SplitRules(settings.split, settings.folds, settings.seed, not previous.keep)
        before = previous.version.manifest.settings if previous.version else {}
        same_split = before.get("split") == settings.split
        same_seed = before.get("seed") == settings.seed
        self._keeps_splits = same_split and same_seed and settings.split is not None
        self._keeps_folds = same_split and same_seed and before.get("folds") == settings.folds

    def member(
        self,
        name: str,
        subject_ids: Sequence[str],
        stratum: str,
        split: str | None,
        old: Row | None,
    ) -> Member:
        """A sample of the source. `old` is the row that it had, if any."""
        member = Member(name, subject_ids, stratum, split)
        if old and self._keeps_splits:
            member.dealt_split = old.get("split")
        if old and self._keeps_folds and "fold" in old:
            member.dealt_fold = str(old["fold"])
        return member

    def stored_member(
        self, name: str, subject_ids: Sequence[str], stratum: str, split: str | None, old: Row
    ) -> Member:
        """A sample that stays although it cannot be read. `split` may be one that it was dealt."""
        member = self.member(name, subject_ids, stratum, split, old)
        if split == member.dealt_split and split in (self._rules.shares or ()):
            member.split = None
        return member

    def former_member(self, old: Row) -> Member:
        """A sample that is leaving the folder, but still shows where its subject belongs."""
        member = self.stored_member("", subject_ids_of(old), "", old.get("split"), old)
        member.counted = False
        return member

    def deal(self, members: Sequence[Member]) -> list[str]:
        """Set each member's split and fold. Returns warnings."""
        warnings = assign(members, self._rules)
        if any(member.split for member in members if member.counted):
            for member in members:  # The first split of a folder that had none.
                member.split = member.split or "train"
        return warnings
