"""Adds the finished results of stores to an archive, such as results/cifar10/runs.tar.xz."""

import argparse
import sys
from pathlib import Path

from gcdbench.storage.archive import ARCHIVE_SUFFIX, add_to_archive, read_archive
from gcdbench.storage.store import Store


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.archive_results", description=__doc__)
    parser.add_argument("archive", type=Path)
    parser.add_argument("directories", nargs="+", type=Path, help="each a results_dir")
    options = parser.parse_args()
    if not options.archive.name.endswith(ARCHIVE_SUFFIX):
        sys.exit(f"Error: the archive's name must end in {ARCHIVE_SUFFIX}: {options.archive}")
    stores = list(map(Store, options.directories))
    for store in stores:
        if not store.read_all_manifests() or store.read_errors:
            sys.exit(f"Error: {' '.join(store.read_errors) or f'{store.root} holds no results.'}")
    add_to_archive(options.archive, stores)
    print(f"{options.archive} holds {len(read_archive(options.archive).runs)} runs.")


if __name__ == "__main__":
    main()
