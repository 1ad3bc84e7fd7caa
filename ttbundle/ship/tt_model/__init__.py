"""Working with tt-model: serving our bundles through it, and turning its bundles into specs."""
