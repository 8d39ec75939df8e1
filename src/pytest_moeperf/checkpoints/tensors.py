"""The tensors of a checkpoint, single or sharded. A shard is opened, or downloaded, only when it is read."""

from functools import cached_property
from pathlib import PurePath
from typing import Any

from ..errors import BadInput
from ..models.files import ModelFiles, read_json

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

    def _open(self, file: str) -> Any:
        # A worker imports this module too, under an interpreter that may lack the library.
        from safetensors import SafetensorError, safe_open

        path = self._files.need(file)
        try:
            return safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise BadInput(f"{path} is damaged, or not downloaded whole: {error}") from error
