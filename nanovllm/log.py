"""The package's logger."""

import logging

logger = logging.getLogger("nanovllm")


def show_log_unless_configured() -> None:
    """Print to stderr if the application has not configured logging, so that the start-up line shows."""
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("nanovllm: %(message)s"))
        # If the application adds a root handler later, stop printing, or each line would appear twice.
        handler.addFilter(lambda record: not logging.root.handlers)
        logger.addHandler(handler)
        logger.setLevel(logger.level or logging.INFO)
