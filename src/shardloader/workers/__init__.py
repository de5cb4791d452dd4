"""Who fills the slots: worker processes, driven over ZeroMQ."""
