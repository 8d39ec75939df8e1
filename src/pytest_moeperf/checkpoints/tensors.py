"""The tensors of a checkpoint, single or sharded. A shard is opened, or downloaded, only when it is read."""

import json
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from torch import Tensor

from ..core.errors import BadInput
from ..models.files import MAX_JSON_BYTES, ModelFiles, read_json

INDEX = "model.safetensors.index.json"


class Tensors:
    def __init__(self, files: ModelFiles) -> None:
        self._files = files

    @cached_property
    def shards(self) -> dict[str, str]:
        """The file that holds each tensor."""
        if index := self._files.find(INDEX):
            shards = read_json(index).get("weight_map")
            if not isinstance(shards, dict) or not all(isinstance(file, str) for file in shards.values()):
                raise BadInput(f"{index} has no weight_map of tensors to files")
            if outside := [file for file in set(shards.values()) if PurePath(file).name != file]:
                raise BadInput(f"{index} names a file outside its folder: {outside[0]}")
            return shards
        if not (files := self._files.tensor_files()):
            raise BadInput(f"{self._files.location} has no .safetensors file; pickled checkpoints are never read")
        return {name: file for file in files for name in self._open(file).keys()}  # noqa: SIM118

    def __getitem__(self, name: str) -> Any:
        """A view that reads only what it is sliced to. Nothing is kept open, so those pages can be dropped."""
        if name not in self.shards:
            raise BadInput(f"the checkpoint has no {name}")
        shard = self._open(self.shards[name])
        if name not in shard.keys():  # noqa: SIM118
            raise BadInput(f"{self.shards[name]} lacks {name}, which the index puts there")
        return shard.get_slice(name)

    def read(self, name: str, expert: int | None = None) -> Tensor:
        """A whole tensor, or one expert's part of one that holds them all."""
        stored = self[name]
        if expert is not None and stored.get_shape() and expert >= stored.get_shape()[0]:
            raise BadInput(f"{name} is {stored.get_shape()}, but the config has an expert {expert}")
        tensor: Tensor = stored[...] if expert is None or not stored.get_shape() else stored[expert]
        return tensor

    def check_files(self) -> None:
        for file in set(self.shards.values()):
            self._open(file)

    def _open(self, file: str) -> Any:
        # A worker imports this module too, under an interpreter that may lack the library.
        from safetensors import SafetensorError, safe_open

        path = self._files.need(file)
        try:
            return safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise BadInput(f"{path} is damaged, or not downloaded whole: {_first_cut(path) or error}") from error


def _first_cut(path: Path) -> str | None:
    """The library does not say where a file ends too soon."""
    with suppress(OSError, ValueError, TypeError, LookupError, AttributeError), path.open("rb") as file:
        if file.peek().startswith(b"version https://git-lfs"):
            return "it is a Git LFS pointer; `git lfs pull` gets the file"
        size = min(int.from_bytes(file.read(8), "little"), MAX_JSON_BYTES)
        ends = {
            name: entry["data_offsets"][1] for name, entry in json.loads(file.read(size)).items() if "dtype" in entry
        }
        cut = min((end, name) for name, end in ends.items() if 8 + size + end > path.stat().st_size)
        return f"it ends before {cut[1]} does"
    return None
