"""Getting a bundle to other hosts and other tools."""
