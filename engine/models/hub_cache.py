"""Hugging Face's standard cache folder, which other programs share."""

import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

from filelock import FileLock
from huggingface_hub import constants

COMMIT = re.compile(r"[0-9a-f]{40}")
# The client writes each download to a name of its own, so no later one can resume it.
PARTIAL = re.compile(r"(?P<etag>[^.]+)\.[0-9a-f]{8}\.incomplete")


class CachedRepo:
    def __init__(self, repo: str) -> None:
        cache, name = Path(constants.HF_HUB_CACHE).absolute(), f"models--{repo.replace('/', '--')}"
        self._folder = cache / name
        self._locks = cache / ".locks" / name

    def commit_of(self, revision: str) -> str | None:
        """Where the revision was when any program last downloaded from it."""
        if COMMIT.fullmatch(revision):
            return revision
        ref = self._folder / "refs" / revision
        return ref.read_text().strip() if ref.is_file() else None

    def note_commit(self, revision: str, commit: str) -> None:
        """The client does so itself, except for a download that names its commit, as ours do."""
        if self.commit_of(revision) != commit:
            ref = self._folder / "refs" / revision
            with suppress(OSError):  # a read-only cache may have had every file
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(commit)

    def files(self, commit: str) -> dict[PurePosixPath, Path]:
        """What has been downloaded of a commit, by its name in the repo."""
        snapshot = self._folder / "snapshots" / commit
        found = snapshot.rglob("*") if COMMIT.fullmatch(commit) else ()
        return {PurePosixPath(f.relative_to(snapshot)): f for f in found if f.is_file()}

    def remove_partial_downloads(self) -> None:
        """Those of processes that were killed. A download that is running holds its lock."""
        for file in self._folder.glob("blobs/*.incomplete"):
            if match := PARTIAL.fullmatch(file.name):
                remove_unless_locked(file, self._locks / f"{match['etag']}.lock")


def remove_unless_locked(file: Path, lock: Path) -> None:
    with suppress(OSError), FileLock(lock, timeout=0):  # a lock's timeout is an OSError too
        file.unlink()


def place_in_repo(file: Path) -> tuple[str, PurePosixPath]:
    """The commit and the name of a file in the cache."""
    snapshot = next((p for p in file.parents if p.parent.name == "snapshots"), file.parent)
    return snapshot.name, PurePosixPath(file.relative_to(snapshot))
