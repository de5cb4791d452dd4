"""The errors this package raises for bad data. Bad arguments raise ValueError or TypeError."""

# How every message names this flag, so that none advises it without its price.
OVERWRITE = "--overwrite, which erases the stored samples whose source is gone"


class ShardLoaderError(Exception):
    """Base of every error defined here."""


class SourceError(ShardLoaderError):
    """A source file, table or sample cannot be converted."""


class MissingExtra(SourceError):
    """An optional package is needed. `extra` names the extra that has it."""

    extra = ""


class NoSpace(ShardLoaderError):
    """A disk has too little room for what is about to be written."""


class FormatError(ShardLoaderError):
    """A shard folder is unfinished, damaged or written by a newer release."""


class DamagedSample(FormatError):
    """One sample's bytes are wrong. Unlike a fault of a whole shard, it may be skipped."""


class StorageError(FormatError):
    """A shard folder cannot be reached or written, or the node cache cannot be used."""


class WorkerError(ShardLoaderError, RuntimeError):
    """A worker keeps dying, is stuck, or raised something that cannot be rebuilt here."""
