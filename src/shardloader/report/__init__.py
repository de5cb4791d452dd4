"""The quality report: measure each sample, find what stands out, and write a page and a CSV."""
