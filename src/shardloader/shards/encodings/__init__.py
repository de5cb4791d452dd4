"""The lossless encodings of compressed shards. docs/reference/format.md specifies their bytes.

Decoding raises ValueError for bytes that are wrong. The reader adds the sample's name.
"""
