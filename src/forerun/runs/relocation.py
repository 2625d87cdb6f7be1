"""Find a file that a run or an experiment recorded by its absolute path, after the two were moved together."""

from collections.abc import Iterator
from pathlib import Path

# A sweep's run is two levels below the sweep, which is usually two below the project.
_MAX_LEVELS_UP = 4


def relocated_paths(recorded: str, folder: Path) -> Iterator[Path]:
    """Existing paths that end as `recorded` does, under `folder` or a folder above it. The nearest come first."""
    if not Path(recorded).is_absolute():
        return
    parts = Path(recorded).parts
    folder = folder.resolve()
    for ancestor in (folder, *folder.parents[:_MAX_LEVELS_UP]):
        for first_part in range(1, len(parts)):
            candidate = ancestor.joinpath(*parts[first_part:])
            if candidate.exists():
                yield candidate


def is_same_place(given: str, recorded: str, folder: Path) -> bool:
    """Whether `given` is the recorded path, or the place to which that has moved along with `folder`."""
    if given == recorded:
        return True
    return not Path(recorded).exists() and Path(given) in relocated_paths(recorded, folder)
