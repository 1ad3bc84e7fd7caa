"""The spec: its schema, how it is loaded and checked, and what it resolves to."""
