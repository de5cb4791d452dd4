"""Where batches live: one shared arena, cut into slots."""
