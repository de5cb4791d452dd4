"""What users bring: image files, the folders they lie in, and label tables."""
