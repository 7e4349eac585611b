"""The option `chat_template`: a template's text, or the file that holds it."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from nanovllm.options.checks import Text


def _read(given: Any) -> Any:
    """A string is a file's name unless it has one of Jinja's tags."""
    is_name = isinstance(given, str) and "{{" not in given and "{%" not in given
    if not (is_name or isinstance(given, os.PathLike)):
        return given
    try:
        text = (path := Path(given).expanduser()).read_text("utf-8-sig")
        return json.loads(text)["chat_template"] if path.suffix == ".json" else text
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ValueError(f"it is neither a Jinja template nor a file that holds one: {error}") from None


TemplateSource = Annotated[Text, BeforeValidator(_read)]
