"""Looking after bundles and their servers."""
