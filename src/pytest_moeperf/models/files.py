"""A model's files, on disk or on the Hugging Face hub. They are only ever read as data."""

import json
import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ..core.errors import BadInput
from .gguf_file import is_gguf

# Kimi-K2's index of tensors is 14 MB.
MAX_JSON_BYTES = 128 << 20


@dataclass(frozen=True)
class ModelFiles:
    location: Path | str
    """A file or a folder, or a hub id."""

    @classmethod
    def at(cls, spec: str, folder: Path) -> "ModelFiles":
        path = folder / os.path.expanduser(spec)  # noqa: PTH111, since Path raises on an unknown user
        if os.path.exists(path):  # noqa: PTH110
            return cls(path.absolute())
        if re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", spec) and not spec.endswith(
            (".json", ".safetensors", ".gguf")
        ):
            return cls(spec)
        raise BadInput(f"there is no file or folder {spec}")

    @property
    def name(self) -> str:
        """Fit for a test's id."""
        folder = self.location if isinstance(self.location, str) else str(self._folder().resolve())
        if is_gguf(self.location):
            folder = re.sub(r"-\d{5}-of-\d{5}$", "", Path(self.location).stem)
        # The hub's cache has models--owner--name/snapshots/commit.
        last = re.sub(r".*/models--.*?--([^/]*)/snapshots/\w+$", r"\1", folder).rpartition("/")[2]
        return re.sub(r"[^a-z0-9.-]+", "_", last.lower())[:48]

    @property
    def title(self) -> str:
        """A config that has a name of its own says more than its folder does."""
        path = Path(self.location)
        return path.stem if path.suffix == ".json" and path.stem not in ("config", "params") else self.name

    def config(self) -> Path:
        if isinstance(self.location, Path) and not self.location.is_dir() and self.location.suffix != ".safetensors":
            return self.location
        if isinstance(self.location, Path) and not self.find("config.json"):
            return self.find("params.json") or self.need("config.json")
        return self.need("config.json")

    def need(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise BadInput(f"{self.location if isinstance(self.location, str) else self._folder()} has no {name}")

    def find(self, name: str) -> Path | None:
        if isinstance(self.location, str):
            return _download(self.location, name)
        return path if (path := self._folder() / name).is_file() else None

    def tensor_files(self) -> list[str]:
        """For a model with no index."""
        if isinstance(self.location, str):
            return ["model.safetensors"]
        if self.location.suffix == ".safetensors":
            return [self.location.name]
        return sorted(path.name for path in self._folder().glob("[!.]*.safetensors"))

    def _folder(self) -> Path:
        path = Path(self.location)
        return path if path.is_dir() else path.parent


@dataclass(frozen=True)
class Source:
    """One layer of a real checkpoint."""

    files: ModelFiles
    layer: int
    fingerprint: str
    has_router: bool


@dataclass(frozen=True)
class Trace:
    """One layer's recorded routing, for a model with these experts and this top-k."""

    path: Path
    layer: int
    experts: int
    top_k: int
    fingerprint: str
    hidden: int = 0
    """The width of its recorded inputs, if it has any."""


def read_json(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_JSON_BYTES + 1)
        if len(content) > MAX_JSON_BYTES:
            raise BadInput(f"it is over {MAX_JSON_BYTES >> 20} MiB")
        document = json.loads(content)
    except (OSError, ValueError, RecursionError) as error:
        raise BadInput(f"cannot read {path} as JSON: {error}") from error
    if not isinstance(document, dict):
        raise BadInput(f"{path} must hold a JSON object")
    return document


@cache
def _download(repository: str, name: str) -> Path | None:
    """Even a file that is on disk costs a request, and a shard is opened for every matrix."""
    try:
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache
    except ImportError:
        raise BadInput(
            f"there is no folder {repository}; to read it as a hub id, install the `hub` extra (huggingface-hub)"
        ) from None
    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:
        cause = (isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__) or error
        # Mirrors of the hub answer with a bare 404, which does not say whether the model or the file is missing.
        if name != "config.json" and isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
            return None
        # Offline, the cache cannot tell an index that was never fetched from one that does not exist.
        if name.endswith(".index.json") and isinstance(try_to_load_from_cache(repository, "model.safetensors"), str):
            return None
        raise BadInput(
            f"there is no folder {repository}, and the hub did not give its {name}: {' '.join(str(cause).split())}"
        ) from error
