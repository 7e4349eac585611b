"""Loaders for the families whose layers have other parts than Llama's, or store them in another way."""

from nanovllm.models.config import ModelConfig
from nanovllm.models.loading.loader import Loader
from nanovllm.models.loading.variants.gemma_loader import GemmaLoader
from nanovllm.models.loading.variants.gpt_oss_loader import GptOssLoader


def loader_class(config: ModelConfig) -> type[Loader]:
    if config.has_post_norms:
        return GemmaLoader
    return GptOssLoader if config.moe and config.moe.is_interleaved else Loader
