"""The files of a model or an adapter, in a folder or on the hub."""

import json
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from nanovllm.log import logger
from nanovllm.models.loading.names import is_spare, is_tower, plain_name
from nanovllm.options import checks

MAX_JSON_BYTES = 64 << 20
TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "vocab.json"  # a tokenizer has one of these at least
CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_INDEX = "model.safetensors.index.json"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SMALL_FILES = [
    "config.json", "generation_config.json", CONFIG_FILE, _INDEX, "*.jinja", *TOKENIZER_FILES,
    "tokenizer_config.json", "merges.txt", "special_tokens_map.json", "added_tokens.json",
    "modules.json", "?_Pooling/config.json", "sentence_bert_config.json", "config_sentence_transformers.json",
    "preprocessor_config.json", "processor_config.json", "chat_template.json",
]  # fmt: skip
_LFS_POINTER = b"version https://git-lfs."
_QUIET_SECONDS = 2  # before a download shows its progress bar


class Files:
    """From the hub, the small files are downloaded at once, and the weights only when they are asked for."""

    def __init__(
        self, name: str | os.PathLike[str], revision: str | None = None, download_dir: Any = None
    ) -> None:
        self.folder = Path(os.path.expanduser(name)).absolute()
        self._download: Callable[[list[str]], object] = lambda patterns: None
        if not self.folder.exists() and isinstance(name, str) and _HUB_ID.fullmatch(name):
            silence = _why_silent(name, revision)
            self.folder = _download(name, revision, download_dir, silence, _SMALL_FILES)
            # A snapshot's folder is named after its commit, so all files come from the same one.
            self._download = partial(_download, name, self.folder.name, download_dir, silence)
        elif not self.folder.is_dir():
            raise FileNotFoundError(
                f"{self.folder} is not a folder: give the one that holds config.json or {CONFIG_FILE}"
            )
        for small in filter(self.has, _SMALL_FILES):  # the tokenizer's loader would not explain a pointer
            self._path(small)

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def json(self, name: str, kind: Any = dict, is_optional: bool = False) -> Any:
        if is_optional and not self.has(name):
            return {}
        path = self._path(name)
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"{path} is larger than {MAX_JSON_BYTES >> 20} MiB")
        try:
            values = json.loads(path.read_bytes())  # given bytes, json copes with a BOM and with UTF-16
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        return checks.parse(str(path), values, kind)

    def has_weights(self) -> bool:
        return self.has(_INDEX) or bool(self._unsharded())

    def weights(self, also: tuple[str, ...] = (), with_tower: bool = False) -> list[Path]:
        """Shards that hold only spare tensors are left out, unless their names begin with one of `also`."""
        needed = self._shards(lambda name: not is_spare(name))
        asked = [shard for shard in self._shards(lambda name: name.startswith(also)) if shard not in needed]
        if not needed or self.has("model.safetensors"):  # as in transformers, that file wins over an index
            needed, with_tower = self._unsharded(), False
        if not needed:
            raise FileNotFoundError(
                f"{self.folder} has no .safetensors weights. Pickled ones (.bin, .pt) are not supported, "
                "since loading them can run code. For random weights, use load_format='dummy'."
            )
        tower = self._shards(is_tower) if with_tower else []
        if missing := [name for name in (*needed, *asked, *tower) if not self.has(name)]:
            self._download(missing)
        # If a shard of the tower is still missing, the model runs on text alone.
        return [self._path(name) for name in dict.fromkeys([*needed, *asked, *filter(self.has, tower)])]

    def adapter_weights(self) -> Path:
        self._download([WEIGHTS_FILE])
        if self.has("adapter_model.bin") and not self.has(WEIGHTS_FILE):
            raise FileNotFoundError(
                f"{self.folder} has no {WEIGHTS_FILE}. A pickled adapter_model.bin is not supported, since "
                "loading it can run code."
            )
        return self._path(WEIGHTS_FILE)

    def _unsharded(self) -> list[str]:
        self._download(["model*.safetensors"])
        found = sorted(file.name for file in self.folder.glob("*.safetensors") if file.name != WEIGHTS_FILE)
        return ["model.safetensors"] if "model.safetensors" in found else found

    def _shards(self, is_wanted: Callable[[str], bool]) -> list[str]:
        if not self.has(_INDEX):
            return []
        name = f"{self.folder / _INDEX}: weight_map"
        weight_map = checks.parse(name, self.json(_INDEX).get("weight_map"), dict[str, str])
        if any(Path(file).name != file for file in weight_map.values()):
            raise ValueError(f"{name} must map each tensor to a file in the same folder")
        return sorted({file for name, file in weight_map.items() if is_wanted(plain_name(name))})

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


def _download(
    hub_id: str, revision: str | None, cache: Any, silence: str | None, patterns: list[str]
) -> Path:
    """Returns the folder that holds the files. If the hub is silent, it holds whichever are in the cache."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """A progress bar that appears after a delay, so that a model that is cached shows none."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "delay": _QUIET_SECONDS})

        def display(self, *args: Any, **options: Any) -> Any:
            return self.format_dict["elapsed"] >= _QUIET_SECONDS and super().display(*args, **options)

    # Without patterns, a folder that lacks some of the repository's files is no error. We may not need them.
    # Of its folders we need only those of sentence-transformers, which are numbered.
    wanted: Any = {"allow_patterns": [] if silence else patterns, "ignore_patterns": ["[!0-9]*/*"]}
    try:
        place: Any = {"revision": revision, "cache_dir": cache, "local_files_only": bool(silence)}
        return Path(snapshot_download(hub_id, tqdm_class=LateBar, **place, **wanted))
    except Exception as error:  # the hub's errors share no base class
        cause = f"{silence}, and the cache lacks the files" if silence else error
        raise FileNotFoundError(
            f"{hub_id!r} is not a folder, and the Hugging Face hub did not provide it: {cause}"
        ) from error


def _why_silent(hub_id: str, revision: str | None) -> str | None:
    """None if the hub answers.

    snapshot_download waits for ever if a firewall accepts its connection and sends nothing. So we first ask
    about a single file, which has a timeout.
    """
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled

    try:
        url = hf_hub_url(hub_id, "config.json", revision=revision)
        get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except OfflineModeIsEnabled:
        return "HF_HUB_OFFLINE is set"
    except Exception as error:  # from whichever HTTP library the hub uses
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        # The download explains a wrong name or a missing permission.
        if status not in (401, 403, 404) and not isinstance(error, HFValidationError):
            logger.warning("the Hugging Face hub did not answer (%r), so only its cache is used", error)
            return f"it did not answer ({error!r})"
    return None
