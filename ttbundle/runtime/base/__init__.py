"""Plumbing that knows nothing of bundles. Each piece is written once, here."""
