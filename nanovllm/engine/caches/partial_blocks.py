"""Reuses the end of a shared prefix, which fills only part of a block.

The prefix cache shares whole blocks. So behind an instruction of 300 tokens, in blocks of 16, each prompt
would compute the last 12 again. That matters if the prompts add only a few dozen tokens of their own. Here
such a prompt starts from a copy of another prompt's block, and overwrites it from where the two differ.
"""

from nanovllm.engine.caches.paged import BlockPool, PagedCache
from nanovllm.engine.request import Request, State
from nanovllm.step import Limits, StepPlan

# A step's copies take a few kernels for each layer, however many they are. So they are made only during a
# flood of short prompts: when the step before the last admitted this many.
MIN_ADMITTED = 32


class PartialBlockCache(PagedCache):
    """The *source* is the last prompt of a step. In cache-aware order, it shares the most with the next ones.

    Copies run before the rest of their step. So a block may be copied even if that step evicts it.
    """

    def __init__(self, limits: Limits, pool: BlockPool) -> None:
        super().__init__(limits, pool)
        # The runner holds a layer's copies in the memory that is reserved for a step's activations.
        self._max_copies = limits.max_num_batched_tokens // limits.block_size
        self._source: Request | None = None
        self._source_blocks: list[int] = []
        # A NaN in a prompt's own tokens spreads to the shared ones in the same block. So a source is used
        # only after its result has come: if it failed, its blocks have left the prefix cache by then.
        self._source_in_flight: Request | None = None
        # Of the step that is being planned.
        self._last_prompt: Request | None = None
        self._num_admitted = self._num_copies = 0

    def begin_step(self) -> None:
        self._source = self._source_in_flight
        self._source_in_flight = self._last_prompt if self._num_admitted >= MIN_ADMITTED else None
        # Looked up now, because the blocks that this step publishes are written only after its copies.
        self._source_blocks = self.pool.lookup(self._source.block_hashes) if self._source else []
        self._last_prompt, self._num_admitted, self._num_copies = None, 0, 0

    def match(self, request: Request, limit: int) -> int:
        start = super().match(request, limit)
        if request.state is not State.WAITING or self._num_copies == self._max_copies:
            return start
        count = self._count_shared(request, start, limit) - self._lookahead
        return start + count if 4 * count >= self.block_size else start  # fewer are quicker to compute

    def extend(self, request: Request, start: int, end: int, plan: StepPlan) -> None:
        is_new = request not in self.tables
        super().extend(request, start, end, plan)
        if not is_new:
            return
        self._num_admitted += 1
        if end == request.num_tokens:
            self._last_prompt = request
        if start % self.block_size:
            depth = start // self.block_size
            plan.copied_blocks.append((self._source_blocks[depth], self.tables[request][depth]))
            self._num_copies += 1

    def _count_shared(self, request: Request, start: int, limit: int) -> int:
        """How many tokens from `start`, where the request's own blocks begin, are the same in the source."""
        depth, source = start // self.block_size, self._source
        if source is None or depth >= len(self._source_blocks):
            return 0
        if depth and request.block_hashes[depth - 1] != source.block_hashes[depth - 1]:
            return 0
        position, end = start, min(start + self.block_size - 1, limit)
        if request.keys != source.keys:
            end = min(end, *(at for at, _ in request.keys.items() ^ source.keys.items()))
        while position < end and request.token_ids[position] == source.token_ids[position]:
            position += 1
        return position - start
