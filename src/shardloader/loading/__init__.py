"""What training sees: datasets, the loader, and the way to the device."""
