"""Comparing a bundle with its records, and restoring what differs."""
