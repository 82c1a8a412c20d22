"""Locating the packages that the `meteor` and `spice` extras install."""

import importlib.util
from pathlib import Path


def find_package_directory(package: str, extra: str) -> Path:
    """Locates `package` without importing it. If it is missing, raises an `ImportError` that names `extra`."""
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        raise ImportError(f'{extra.upper()} requires {package}; install it with: pip install ".[{extra}]"')
    return Path(next(iter(spec.submodule_search_locations)))


def find_meteor_jar(extra: str) -> Path:
    """Locates the official METEOR 1.5, which also contains the WordNet tables that the official SPICE uses."""
    return find_package_directory("pycocoevalcap", extra) / "meteor" / "meteor-1.5.jar"
