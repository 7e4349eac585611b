"""OpenAI's /v1/embeddings."""

import base64
from typing import Any, Literal

from nanovllm.client.vectors import Embedder
from nanovllm.serving.apis.bodies import Body, Json
from nanovllm.serving.apis.choices import Choice
from nanovllm.serving.apis.completion import Completion
from nanovllm.serving.apis.openai_bodies import BOOKKEEPING, TextBody


class EmbeddingsBody(Body):
    ignored = BOOKKEEPING
    neutral = {"add_special_tokens": [True], "priority": [0]}

    input: str | list[Any]
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    truncate_prompt_tokens: int | None = None


class EmbeddingsReply(Completion):
    """Each input is a choice that ends without a token."""

    def __init__(
        self, body: TextBody, model: str, choices: list[Choice], embedder: Embedder, is_base64: bool
    ) -> None:
        super().__init__(body, model, choices)
        self._embedder, self._is_base64 = embedder, is_base64

    def reply(self) -> Json:
        data = []
        for choice in self.choices:
            vector = self._embedder.vector(choice.latest).astype("<f4")
            values = base64.b64encode(vector.tobytes()).decode() if self._is_base64 else vector.tolist()
            data.append({"object": "embedding", "index": choice.index, "embedding": values})
        return {**self._head, "object": "list", "data": data, "usage": self.usage()}
