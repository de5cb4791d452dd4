"""The last leg: from the ring to an accelerator."""
