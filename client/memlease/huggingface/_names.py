"""Naming a shared copy after its checkpoint, and deleting the copies that it supersedes.

A name is `huggingface/LABEL/PLACE/FILES/SETTINGS`, whose last three parts are hashes. PLACE says
where the checkpoint is, FILES which files are there now, and SETTINGS how they were loaded.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from memlease._internal.client import default_client
from memlease_common.errors import NotFoundError
from memlease_common.files import identity

_SNAPSHOT = re.compile(r"(.*/models--([^/]+))/snapshots/([0-9a-f]{40})(/.*)")
_SHARD = re.compile(r"-\d+-of-\d+")


def of_checkpoint(files: Sequence[str | os.PathLike[str]], settings: object) -> str:
    """Call this before the files are read, so that old weights never get new files' name."""
    first = Path(os.path.abspath(files[0]))
    label, place = first.parent.name, str(first.with_name(_SHARD.sub("", first.name)))
    if in_cache := _SNAPSHOT.fullmatch(place):
        repository, label, commit, rest = in_cache.groups()
        place = f"{repository}@{_branch_at(Path(repository), commit)}{rest}"
    label = re.sub(r"[^\w.-]", "_", label, flags=re.ASCII)[:100]
    identities = list(map(identity, files))
    return "/".join(["huggingface", label, _hash(place), _hash(identities), _hash(settings)])


def derived(name: str, change: object) -> str:
    """Return the name for the same checkpoint after a conversion."""
    checkpoint, _, settings = name.rpartition("/")
    return f"{checkpoint}/{_hash([settings, change])}"


def delete_superseded(name: str) -> None:
    """Delete every copy of the files that used to be in this checkpoint's place."""
    place, files, _ = name.rsplit("/", 2)
    client = default_client()
    for other in [buffer.name for buffer in client.list_buffers()]:
        if other.startswith(f"{place}/") and not other.startswith(f"{place}/{files}/"):
            with contextlib.suppress(NotFoundError):
                client.delete(other)


def _branch_at(repository: Path, commit: str) -> str:
    """Return the branch that is at a commit in the Hub's cache, or else the commit."""
    refs = repository / "refs"
    for ref in refs / "main", *sorted(refs.rglob("*")):
        with contextlib.suppress(OSError):
            if ref.read_bytes().strip() == commit.encode():
                return str(ref.relative_to(refs))
    return commit


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]
