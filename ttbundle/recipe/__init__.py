"""From a spec to the files of a bundle."""
