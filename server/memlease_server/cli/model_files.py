"""Finds the files that hold a model's weights, in a folder or on the Hugging Face Hub."""

import json
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from memlease_common.errors import quote

INDEX = ".safetensors.index.json"
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?")
_SHARD = re.compile(r"-\d+-of-\d+")
_USUAL = [
    stem + suffix
    for stem in ("model", "diffusion_pytorch_model", "adapter_model")
    for suffix in (".safetensors", INDEX)  # This is the order in which transformers looks.
]

Fetch = Callable[[str], Path]  # Gives the local file for a path inside the model's folder.
Found = list[tuple[str, Path]]  # Each file, with the prefix for its tensors' keys.


def is_hub_id(source: str) -> bool:
    return bool(_HUB_ID.fullmatch(source)) and not Path(source).exists()


def on_hub(source: str) -> Found:
    """Download the weights of `OWNER/MODEL[@REVISION]` to Hugging Face's cache."""
    try:
        import huggingface_hub as hub
        from huggingface_hub.constants import HF_HUB_OFFLINE
    except ImportError:
        raise ValueError(
            "there is no such file, and a model on the Hub needs `pip install 'memlease[hub]'`"
        ) from None
    repository, _, revision = source.partition("@")
    try:
        # The folder is named after the commit, so a branch that moves cannot mix two models.
        folder = Path(
            hub.snapshot_download(
                repository, revision=revision or None, allow_patterns="config.json"
            )
        )
        if HF_HUB_OFFLINE:
            return in_folder(folder)
        names = [
            each.rfilename for each in hub.model_info(repository, revision=folder.name).siblings
        ]
    except Exception as error:  # Each release of the client has other errors.
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"there is no such file, and the Hub gave no such model ({reason})"
        ) from None
    return _find(
        names, lambda name: Path(hub.hf_hub_download(repository, name, revision=folder.name))
    )


def in_folder(folder: Path) -> Found:
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return _find([str(path.relative_to(folder)) for path in paths], folder.joinpath)


def in_index(index: Path) -> Found:
    return [("", file) for file in _files_of(index.name, index.parent.joinpath)]


def _find(names: list[str], fetch: Fetch) -> Found:
    folders: dict[str, list[str]] = {}
    for folder, _, name in (each.rpartition("/") for each in sorted(names)):
        if name.endswith((".safetensors", INDEX)) and not name.startswith("."):
            folders.setdefault(folder, []).append(name)
    is_pipeline = "model_index.json" in names  # diffusers keeps each model in a subfolder.
    wanted = [each for each in folders if bool(each) == is_pipeline and "/" not in each]
    if not wanted:
        raise ValueError("it has no .safetensors file. Convert other formats first")
    chosen = [(each, str(PurePosixPath(each, _choose(folders[each])))) for each in wanted]
    return [(each and f"{each}.", file) for each, name in chosen for file in _files_of(name, fetch)]


def _choose(names: list[str]) -> str:
    """Return the one file or index that stands for the model."""
    whole = [name for name in names if not _SHARD.search(name)]
    if not whole:
        raise ValueError(f"{quote(names[0])} is a shard, and its *{INDEX} is missing")
    if usual := [name for name in _USUAL if name in whole]:
        return usual[0]
    if len(whole) > 1:
        raise ValueError(f"it has several checkpoints, so name one of them: {quote(whole)}")
    return whole[0]


def _files_of(name: str, fetch: Fetch) -> list[Path]:
    if not name.endswith(".json"):
        return [fetch(name)]
    match json.loads(fetch(name).read_bytes()):
        case {"weight_map": dict(shard_of)} if shard_of:
            shards = sorted(set(map(str, shard_of.values())))
        case _:
            raise ValueError(f"{quote(name)} has no weight_map")
    if outside := [shard for shard in shards if "/" in shard]:
        raise ValueError(f"{quote(name)} names {quote(outside[0])}, which is not beside it")
    return [fetch(str(PurePosixPath(name).with_name(shard))) for shard in shards]
