"""OpenAI's /v1/embeddings."""

import base64
from typing import Any, Literal

from nanovllm.client.vectors import Embedder
from nanovllm.serving.apis.bodies import Body, Json
from nanovllm.serving.apis.completion import Completion, Prepared
from nanovllm.serving.apis.openai_bodies import BOOKKEEPING


class EmbeddingsBody(Body):
    ignored = BOOKKEEPING
    neutral = {"add_special_tokens": [True], "priority": [0]}

    input: str | list[Any]
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    truncate_prompt_tokens: int | None = None


class EmbeddingsReply(Completion):
    """Each input is a request that ends without a token."""

    def __init__(self, prepared: Prepared, embedder: Embedder, encoding_format: str) -> None:
        super().__init__(prepared)
        self._embedder, self._is_base64 = embedder, encoding_format == "base64"

    def reply(self) -> Json:
        data = []
        for update in self.latest:
            vector = self._embedder.vector(update).astype("<f4")
            values = base64.b64encode(vector.tobytes()).decode() if self._is_base64 else vector.tolist()
            data.append({"object": "embedding", "index": update.number, "embedding": values})
        return {**self._head("list"), "data": data, "usage": self.usage()}
