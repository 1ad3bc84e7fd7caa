"""One .tar.zst of an installed bundle, for a host with no network."""
