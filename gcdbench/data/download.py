"""Cached downloads with checksum verification."""

from pathlib import Path

from platformdirs import user_cache_path

from gcdbench.errors import InputError


def cache_folder() -> Path:
    """Return the default data root, in which datasets and weights are cached.

    Returns:
        The `gcdbench` directory in the user's cache directory.
    """
    return user_cache_path("gcdbench")


def fetch_file(url: str, checksum: str, path: Path) -> Path:
    """Return `path`, after downloading `url` unless the file matches `checksum`."""
    import pooch

    try:
        pooch.retrieve(url, checksum, path.name, path.parent, progressbar=True)
    except (OSError, ValueError) as error:
        file_state_text = "is corrupt" if path.exists() else "is missing"
        failure_text = "gave another file" if type(error) is ValueError else "failed"
        raise InputError(
            f"{path.name} {file_state_text}, and downloading it {failure_text}. Get {url} and put "
            f"it at {path}."
        ) from error
    return path
