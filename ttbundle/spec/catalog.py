"""The specs that ship with ttbundle."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
CATALOG = _PACKAGE / "bundles" if (_PACKAGE / "bundles").is_dir() else _PACKAGE.parent / "bundles"
"""The catalog's folder: inside the package when installed from a wheel, and beside it in a checkout."""


def catalog() -> dict[str, Path]:
    """Return each spec's file, by its name."""
    return dict(sorted((path.stem, path) for path in CATALOG.glob("*.toml")))
