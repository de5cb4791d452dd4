"""Make one batch, in a worker or in the training process, and carry it between the two."""
