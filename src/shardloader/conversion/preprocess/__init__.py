"""What happens to one sample between reading and storing it."""
