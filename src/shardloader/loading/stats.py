"""Where a loader's time and memory go, and what to do about it."""

from dataclasses import dataclass

from shardloader.sizes import format_size

_NEGLIGIBLE_WAIT = 0.05
_SLOW_READ_BYTES_PER_SECOND = 1e9
_QUICK_BATCH_SECONDS = 2e-4
_DISK_BOUND_BATCH_SECONDS = 2e-3
_GROWTH_BYTES = 500_000_000  # Imports, compiling and scratch memory stay well below this.
_LARGER_BATCHES = "Raise batch_size: these batches are so quick that the cost per batch dominates."


@dataclass
class Stats:
    """Totals since the loader was made. docs/reference/loader.md explains each."""

    batches: int = 0
    samples: int = 0
    skipped: int = 0
    startup_seconds: float = 0.0
    wait_seconds: float = 0.0
    consumer_seconds: float = 0.0
    read_seconds: float = 0.0
    transform_seconds: float = 0.0
    transfer_seconds: float = 0.0
    lent: int = 0
    copied: int = 0
    oversized: int = 0
    largest_batch_bytes: int = 0
    restarts: int = 0
    workers: int = 0
    cores: int = 0
    slots: int = 0
    slots_wanted: int = 0
    slot_bytes: int = 0
    arena_bytes: int = 0
    staging_bytes: int = 0
    pinned: bool = False
    shard_backed: bool = False
    fetch_seconds: float = 0.0
    fetched_bytes: int = 0
    cpu_seconds: float = 0.0
    worker_growth_bytes: int = 0
    renewals: int = 0
    # For the advice.
    augments: bool = False
    decodes: bool = False
    could_renew: bool = False

    @property
    def wait_fraction(self) -> float:
        """The share of the training loop's time that was spent inside next()."""
        total = self.wait_seconds + self.consumer_seconds
        return self.wait_seconds / total if total else 0.0

    @property
    def advice(self) -> str:
        """The one setting most worth changing."""
        if not self.batches:
            return "Nothing has been loaded yet."
        if self.could_renew and self.worker_growth_bytes > max(_GROWTH_BYTES, 4 * self.slot_bytes):
            return (
                'Set worker_memory to what each worker may grow by, such as "1GB": one has grown '
                f"by {format_size(self.worker_growth_bytes)}."
            )
        if self.wait_fraction < _NEGLIGIBLE_WAIT:
            return "Change nothing: training hardly waits for data."
        if self.oversized > self.batches // 20:
            wanted = self.slots_wanted * self.largest_batch_bytes
            return f"Set memory_limit={wanted}: large batches miss the ring."
        if self.transfer_seconds > self.wait_seconds / 2:
            if self.staging_bytes:
                return "Set num_workers one lower: the staging copy needs a core of its own."
            return "Convert with a smaller --dtype, and cast with dtype=: transfers take the time."
        if 0 < self.slots < min(self.slots_wanted, self.workers + 2):
            wanted = self.slots_wanted * self.slot_bytes
            return f"Set memory_limit={wanted}: with {self.slots} slots, some workers stand idle."
        if self.fetch_seconds > self.read_seconds + self.transform_seconds:
            return (
                "Set cache_size to hold the dataset, or convert with --compress: fetching takes "
                "the time. If it fits already, the next epoch will fetch nothing."
            )
        per_batch = (self.read_seconds + self.transform_seconds) / self.batches
        if per_batch < _QUICK_BATCH_SECONDS:
            return _LARGER_BATCHES
        if self.workers < self.cores:
            return f"Set num_workers={self.cores}: that many cores are free for this rank."
        if self.workers > 2 * self.cores:
            return f"Set num_workers={self.cores}: more workers than cores only take turns."
        if self.transform_seconds > self.read_seconds:
            return "Move work from transform to device_transform or the conversion: cores are full."
        if not self.shard_backed:
            return "Pass a folder made by shardloader.convert: __getitem__ keeps every core busy."
        computes = self.cpu_seconds > (self.read_seconds + self.transform_seconds) / 2
        if computes and self.augments and self.decodes:
            return (
                "Convert without --compress, or move the Augment to device_transform: decoding "
                "and augmenting keep every core busy."
            )
        if computes and self.augments:
            return "Move the Augment to device_transform: augmenting keeps every core busy."
        if computes and self.decodes:
            return "Convert with --codec lz4, or without --compress: decoding fills every core."
        if self.slot_bytes / per_batch > _SLOW_READ_BYTES_PER_SECOND:
            return "Convert with a smaller --dtype or --size: every core copies at memory speed."
        if per_batch < _DISK_BOUND_BATCH_SECONDS:
            return _LARGER_BATCHES
        if computes:
            return "Give the job more cores: cutting and casting the samples keeps them all busy."
        return "Set the path to a copy on a faster, local disk: reading is far below RAM speed."

    def __str__(self) -> str:
        arena = f"{format_size(self.arena_bytes)} in {self.slots} slots"
        staging = f", {format_size(self.staging_bytes)} staging" if self.staging_bytes else ""
        rows = {
            "delivered": f"{self.batches} batches, {self.samples} samples, {self.skipped} skipped",
            "waiting": f"{self.wait_seconds:.3f} s ({self.wait_fraction:.1%} of the loop), "
            f"after {self.startup_seconds:.3f} s to start",
            "fetching": f"{self.fetch_seconds:.3f} s waited, {format_size(self.fetched_bytes)}",
            "reading": f"{self.read_seconds:.3f} s",
            "transforming": f"{self.transform_seconds:.3f} s",
            "transferring": f"{self.transfer_seconds:.3f} s",
            "batches": f"{self.lent} lent, {self.copied} copied, {self.oversized} oversized",
            "workers": f"{self.workers} on {self.cores} cores, {self.restarts} restarts",
            "worker growth": f"up to {format_size(self.worker_growth_bytes)}, "
            f"{self.renewals} renewed",
            "arena": f"{arena}, {'pinned' if self.pinned else 'not pinned'}{staging}",
            "advice": self.advice,
        }
        if not (self.fetch_seconds or self.fetched_bytes):
            del rows["fetching"]
        if not self.workers:
            del rows["worker growth"]
        return "\n".join(f"{name:<14}{text}" for name, text in rows.items())
