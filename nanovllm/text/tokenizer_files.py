"""Loads a checkpoint's tokenizer, so that its ids and text are those of the checkpoint's own files."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

VOCABULARIES = "tokenizer.json", "tokenizer.model", "vocab.json"
_TEXT_FILES = [
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "merges.txt", "chat_template.jinja", "additional_chat_templates/*.jinja",
]  # fmt: skip
_NEEDS = {"tokenizer.model": "`pip install sentencepiece protobuf`", "vocab.json": "merges.txt"}


def load_tokenizer(folder: Path) -> Any:
    """The transformers tokenizer, or None if the folder has no vocabulary.

    transformers reads a copy of the files. It fails on a BOM, and on a config.json that names custom code.
    """
    vocabulary = next((name for name in VOCABULARIES if (folder / name).exists()), None)
    if vocabulary is None:
        return None

    import transformers  # only now, since it takes over a second

    # The class that tokenizer_config.json names would replace the rules in tokenizer.json with its own.
    is_complete = vocabulary == "tokenizer.json"
    loader = transformers.PreTrainedTokenizerFast if is_complete else transformers.AutoTokenizer
    with tempfile.TemporaryDirectory() as copy:
        try:
            _copy_files(folder, Path(copy), vocabulary)
            tokenizer = loader.from_pretrained(copy, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises plain Exceptions
            needs = (
                "" if is_complete else f" (a {vocabulary} with no tokenizer.json needs {_NEEDS[vocabulary]})"
            )
            cause = _broken_file(folder) or f"{error}{needs}"
            raise ValueError(f"cannot load the tokenizer in {folder}: {cause}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"{type(tokenizer).__name__} is not supported: {folder} needs a tokenizer.json")
    if not tokenizer.chat_template and (path := folder / "chat_template.json").is_file():  # a processor's
        tokenizer.chat_template = json.loads(path.read_bytes()).get("chat_template")
    tokenizer.name_or_path = str(folder)
    return tokenizer


def _copy_files(folder: Path, copy: Path, vocabulary: str) -> None:
    for path in _text_files(folder):
        target = copy / path.relative_to(folder)
        target.parent.mkdir(exist_ok=True)
        target.write_text(path.read_text("utf-8-sig"), "utf-8")
    if vocabulary != "tokenizer.json":
        # Without merges.txt, transformers would load a tokenizer that gives other ids.
        shutil.copy(folder / ("merges.txt" if vocabulary == "vocab.json" else vocabulary), copy)
        # These choose the tokenizer's class, if tokenizer_config.json names none.
        config = json.loads((folder / "config.json").read_bytes())
        kept = {name: config[name] for name in ("model_type", "tokenizer_class") if name in config}
        (copy / "config.json").write_text(json.dumps(kept))


def _text_files(folder: Path) -> list[Path]:
    return [path for pattern in _TEXT_FILES for path in folder.glob(pattern)]


def _broken_file(folder: Path) -> str | None:
    """transformers' own errors do not name the file."""
    for path in _text_files(folder):
        try:
            if (text := path.read_text("utf-8-sig")).startswith("version https://git-lfs"):
                return f"{path.name} is a git-LFS pointer, not the file itself: run `git lfs pull`"
            if path.suffix == ".json" and not isinstance(json.loads(text), dict):
                return f"{path.name} does not hold a JSON object"
        except (OSError, ValueError, RecursionError) as error:
            return f"{path.name} cannot be read: {error}"
    return None
