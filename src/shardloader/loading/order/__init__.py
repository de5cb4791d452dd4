"""Which samples make each batch, on which rank, and how far the loader has come."""
