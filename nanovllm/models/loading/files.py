"""The files of a model or an adapter, in a folder or on the hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from nanovllm.models.loading.adapters import CONFIG_FILE, WEIGHTS_FILE
from nanovllm.models.loading.hub import Repository
from nanovllm.models.loading.names import is_spare, plain_name
from nanovllm.options import checks

MAX_JSON_BYTES = 64 << 20
TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "vocab.json"  # a tokenizer has one of these at least
_INDEX = "model.safetensors.index.json"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SMALL_FILES = [
    "config.json", "generation_config.json", CONFIG_FILE, _INDEX, "*.jinja", *TOKENIZER_FILES,
    "tokenizer_config.json", "merges.txt", "special_tokens_map.json", "added_tokens.json",
]  # fmt: skip
_LFS_POINTER = b"version https://git-lfs."


class Files:
    """From the hub, the small files are downloaded at once, and the weights only when they are asked for."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.folder = Path(os.path.expanduser(name))
        self._repository = None
        if not self.folder.exists() and isinstance(name, str) and _HUB_ID.fullmatch(name):
            self._repository = Repository(name, revision)
            self.folder = self._repository.download(_SMALL_FILES)
        elif not self.folder.is_dir():
            raise FileNotFoundError(
                f"{self.folder} is not a folder: give the one that holds config.json or {CONFIG_FILE}"
            )
        for small in filter(self.has, _SMALL_FILES):  # the tokenizer's loader would not explain a pointer
            self._path(small)

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def json(self, name: str) -> dict[str, Any]:
        path = self._path(name)
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"{path} is larger than {MAX_JSON_BYTES >> 20} MiB")
        try:
            values = json.loads(path.read_bytes())  # given bytes, json copes with a BOM and with UTF-16
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise checks.refuse(str(path), "a JSON object", values)
        return values

    def has_weights(self) -> bool:
        return self.has(_INDEX) or bool(self._model_weights())

    def require_weights(self) -> list[Path]:
        if not (files := self._model_weights()):
            raise FileNotFoundError(
                f"{self.folder} has no .safetensors weights. Pickled ones (.bin, .pt) are not supported, "
                "since loading them can run code. For random weights, use load_format='dummy'."
            )
        return files

    def adapter_weights(self) -> Path:
        if self._repository:
            self._repository.download([WEIGHTS_FILE])
        if self.has("adapter_model.bin") and not self.has(WEIGHTS_FILE):
            raise FileNotFoundError(
                f"{self.folder} has no {WEIGHTS_FILE}. A pickled adapter_model.bin is not supported, since "
                "loading it can run code."
            )
        return self._path(WEIGHTS_FILE)

    def _model_weights(self) -> list[Path]:
        shards = self._shard_names()
        if self._repository:
            self._repository.download(shards or ["model*.safetensors"])
        if self.has("model.safetensors"):
            shards = ["model.safetensors"]
        found = sorted(file.name for file in self.folder.glob("*.safetensors") if file.name != WEIGHTS_FILE)
        return [self._path(name) for name in shards or found]

    def _shard_names(self) -> list[str]:
        if not self.has(_INDEX):
            return []
        weight_map = self.json(_INDEX).get("weight_map")
        if not isinstance(weight_map, dict) or not all(
            isinstance(file, str) and Path(file).name == file for file in weight_map.values()
        ):
            raise ValueError(
                f"{self.folder / _INDEX}: 'weight_map' must map each tensor to a file in the same folder"
            )
        return sorted({file for name, file in weight_map.items() if not is_spare(plain_name(name))})

    def _path(self, name: str) -> Path:
        """The path of a file that must exist and hold its content."""
        path = self.folder / name
        if not path.is_file():
            # A trainer saves to checkpoint-500, checkpoint-1000 and so on.
            inner = sorted(self.folder.glob(f"*/{name}"), key=lambda each: (len(str(each)), each))
            hint = f"; did you mean the folder {inner[-1].parent}?" if inner else ""
            raise FileNotFoundError(f"{self.folder} has no {name}{hint}")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ValueError(f"{path} is a git-LFS pointer, not the file itself: run `git lfs pull`")
        return path
