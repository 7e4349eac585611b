"""Puts a scheduler together: a cache for each kind that the layers declare, a queue, and perhaps drafts."""

from collections import Counter

from nanovllm.engine.caches.cache import Cache
from nanovllm.engine.caches.image_rows import ImageRows
from nanovllm.engine.caches.paged import BlockPool
from nanovllm.engine.caches.partial_blocks import PartialBlockCache
from nanovllm.engine.caches.state import StateCache
from nanovllm.engine.caches.window import WindowCache
from nanovllm.engine.drafts.draft_cache import DraftCache
from nanovllm.engine.drafts.policy import Policy
from nanovllm.engine.drafts.speculation import Speculation
from nanovllm.engine.scheduler import Counters, Scheduler
from nanovllm.engine.shares import CallerShares
from nanovllm.engine.waiting import ArrivalOrder, CountingQueue, PrefixOrder, WaitingQueue
from nanovllm.step import Limits


class Assembly:
    """Makes a new, empty scheduler each time that it is called: at start-up, and after a step has failed."""

    pool: BlockPool  # of the newest scheduler

    def __init__(
        self,
        limits: Limits,
        prefix_caching: bool = True,
        cache_aware: bool = True,
        drafts: Policy | None = None,
    ) -> None:
        self._limits, self._drafts = limits, drafts
        self._prefix_caching, self._cache_aware = prefix_caching, prefix_caching and cache_aware

    def __call__(self, counters: Counters) -> Scheduler:
        limits = self._limits
        wanted: Counter[bytes] = Counter()
        pool = self.pool = BlockPool(limits.num_blocks, wanted)
        order = PrefixOrder(pool, wanted) if self._cache_aware else ArrivalOrder()
        waiting = WaitingQueue(order)
        paged = PartialBlockCache(limits, pool)
        caches: list[Cache] = [paged, CallerShares(limits)]
        if "state" in limits.cache_sizes or limits.window_groups:  # these keep only some prefixes
            waiting = CountingQueue(order, limits.block_size)
            if "state" in limits.cache_sizes:
                caches.append(StateCache(limits, pool, waiting.demand))
            if limits.window_groups:
                caches.insert(0, WindowCache(limits, paged, waiting.demand))
        if limits.max_image_tokens:
            caches.append(ImageRows(limits, waiting, pool))
        if draft_cache := limits.draft_model and DraftCache(limits.draft_model):
            caches.append(draft_cache)
        if speculation := Speculation(self._drafts, pool, draft_cache) if self._drafts else None:
            caches.append(speculation)
        return Scheduler(limits, caches, waiting, counters, self._prefix_caching, speculation)
