"""From patch predictions back to volumes and files."""
