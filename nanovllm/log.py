"""The package's logger."""

import logging

logger = logging.getLogger("nanovllm")


def show_log_unless_configured() -> None:
    """The start-up line should be seen by someone who has never set up logging."""
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("nanovllm: %(message)s"))
        handler.addFilter(lambda record: not logging.root.handlers)  # or it would be printed twice
        logger.addHandler(handler)
        logger.setLevel(logger.level or logging.INFO)
