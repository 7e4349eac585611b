"""Downloads files from the Hugging Face hub, or finds them in its cache."""

from pathlib import Path
from typing import Any

from nanovllm.log import logger

_QUIET_SECONDS = 2  # before a download shows its progress bar


class Repository:
    """One model on the hub. All its files come from the same commit."""

    def __init__(self, hub_id: str, revision: str | None) -> None:
        self._hub_id, self._revision = hub_id, revision
        self._silence = _why_silent(hub_id, revision)

    def download(self, patterns: list[str]) -> Path:
        """Returns the folder that holds the files."""
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

        class LateBar(tqdm):
            """A progress bar that appears after a delay, so that a model that is cached shows none."""

            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **{**options, "delay": _QUIET_SECONDS})

            def display(self, *args: Any, **options: Any) -> Any:
                return self.format_dict["elapsed"] >= _QUIET_SECONDS and super().display(*args, **options)

        try:
            folder = snapshot_download(
                self._hub_id,
                revision=self._revision,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],
                local_files_only=bool(self._silence),
                tqdm_class=LateBar,
            )
        except Exception as error:  # the hub's errors share no base class
            cause = f"{self._silence}, and the cache lacks the files" if self._silence else error
            raise FileNotFoundError(
                f"{self._hub_id!r} is not a folder, and the Hugging Face hub did not provide it: {cause}"
            ) from error
        self._revision = Path(folder).name  # a snapshot's folder is named after its commit
        return Path(folder)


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
    except (HfHubHTTPError, HFValidationError):  # snapshot_download explains these
        return None
    except OfflineModeIsEnabled:
        return "HF_HUB_OFFLINE is set"
    except Exception as error:  # from whichever HTTP library the hub uses
        logger.warning("the Hugging Face hub did not answer (%r), so only its cache is used", error)
        return f"it did not answer ({error!r})"
    return None
