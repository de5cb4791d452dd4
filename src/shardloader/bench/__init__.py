"""Time ShardLoader and the stock DataLoader side by side."""
