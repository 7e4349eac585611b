"""The real loop and scheduler, against a device that remembers the prefix behind each slot and each state."""

import random
from array import array
from dataclasses import replace
from itertools import groupby, product
from typing import NamedTuple

from nanovllm import SamplingParams
from nanovllm.engine.assembly import Assembly
from nanovllm.engine.drafts import costs
from nanovllm.engine.drafts.draft_cache import DraftCache
from nanovllm.engine.loop import Engine
from nanovllm.engine.request import Request
from nanovllm.step import IN_FLIGHT, Limits, StepPlan, StepResult

PARAMS = SamplingParams(prompt_logprobs=0)
VOCAB, EOS = 3, 2
KEYS = [{}, {0: b"salt"}, {2: b"red"}, {2: b"blue"}]  # a request's noise_key is an index into these


def cost_of(num_layers, num_weights):
    return costs.StepCost(
        costs.GPU, num_layers, 2 * num_weights, 0, 0, num_weights, 147_456, tokens_per_read=4
    )


COST, HEAD_COST = cost_of(36, 7.6e9), cost_of(1, 0.47e9)  # of Qwen3-8B, and of a head for it


def limits_of(rows, tokens, length, block_size, blocks, copies=None, spare_chunks=0, groups=0, tail=0):
    states = {} if copies is None else {"state": rows + copies}
    return Limits(rows, tokens, length, block_size, {"paged": blocks, **states}, spare_chunks, groups, tail)


def digest_after(digest, token_id, key):
    """Stands for a token's keys and values, and for the state after it. Both depend on its whole prefix."""
    return hash((digest, token_id, int.from_bytes(key or b"", "big")))


def digests_of(ids, keys):
    digests = [0]
    for position, id_ in enumerate(ids):
        digests.append(digest_after(digests[-1], id_, keys.get(position)))
    return digests[1:]


def next_token(digest):
    return EOS if digest % 11 == 0 else digest >> 8 & 1


def run_alone(request):
    ids = request.token_ids[: request.prompt_length].tolist()
    while True:
        ids.append(next_token(digests_of(ids, request.keys)[-1]))
        if len(ids) == request.max_length or ids[-1] in request.stop_ids:
            return ids


class Score(NamedTuple):
    own: int  # in place of a log-probability, the digest that it came from
    successor: int


class Device:
    """Knows only what the plans tell it."""

    def __init__(self, limits, error_rate=0, predict=next_token):
        """Its drafter knows what `predict` will say, and gets a share of it wrong."""
        self.limits, self.slots, self.tables, self.keys = limits, {}, {}, {}
        self.error_rate, self.predict, self.rng = error_rate, predict, random.Random(0)
        self.newest, self.drafts = (
            {},
            [],
        )  # for each row: the position of its newest token, that id, its draft
        self.head = {}  # with a lookahead, a slot also has an entry that depends on the next token
        self.states, self.aside = {}, {}  # a state is the digests of the tokens that it has seen
        self.seen = {"copied blocks": 0, "restored states": 0, "states saved from a draft": 0}
        self.window_tables, self.seen["reused tails"] = {}, 0
        self.seen |= dict.fromkeys(["corrected positions", "caught up again", "draft model's reuses"], 0)
        self.draft_model = limits.draft_model and Device(limits.draft_model)

    def slot(self, row, position):
        return self.tables[row][position // self.limits.block_size], position % self.limits.block_size

    def run(self, plan):
        limits, size = self.limits, self.limits.block_size
        assert len(plan.token_ids) == sum(plan.counts) <= limits.max_num_batched_tokens
        rows = [row for row, _ in groupby(plan.rows)]  # with drafts, a row has several chunks in a row
        assert len(set(rows)) == len(rows) and max(rows) < limits.max_num_seqs
        assert len(plan.rows) <= limits.max_num_chunks
        for admission in plan.admitted:
            self.tables[admission.row], self.keys[admission.row] = [], KEYS[admission.noise_key]
            self.states[admission.row], self.aside[admission.row] = [], []
        for row, first, blocks in plan.new_blocks:
            assert first == len(self.tables[row]) and max(blocks) < limits.num_blocks
            self.tables[row] += blocks
        assert len(plan.copied_blocks) * size <= limits.max_num_batched_tokens
        self.slots |= {(new, i): self.slots[old, i] for old, new in plan.copied_blocks for i in range(size)}
        self.seen["copied blocks"] += len(plan.copied_blocks)

        self.head |= {
            (new, i): self.head.get((old, i)) for old, new in plan.copied_blocks for i in range(size)
        }

        plan = self.place(plan)
        ids, written, chunks = iter(plan.token_ids), set(), []
        for row, start, count in zip(plan.rows, plan.starts, plan.counts):
            assert count > 0 and start + count <= limits.max_model_len
            digest = self.slots[self.slot(row, start - 1)][1] if start else 0
            chunks.append([])
            for position in range(start, start + count):
                id_ = next(ids)
                digest, slot = (
                    digest_after(digest, id_, self.keys[row].get(position)),
                    self.slot(row, position),
                )
                assert slot not in written
                written.add(slot)
                self.slots[slot] = id_, digest
                chunks[-1].append(digest)
        # Attention comes after all the stores, and must find one unbroken prefix in each row's slots.
        prefixes = {}
        for row, start, count in zip(plan.rows, plan.starts, plan.counts):
            seen_ids, seen_digests = zip(*(self.slots[self.slot(row, p)] for p in range(start + count)))
            assert list(seen_digests) == digests_of(seen_ids, self.keys[row])
            prefixes.setdefault(row, list(seen_digests[:start]))
        if limits.window_groups:
            self.run_windows(plan, chunks, written)
        if "state" in limits.cache_sizes:
            self.run_states(plan, chunks, prefixes)

        if limits.lookahead:
            self.run_head(plan)

        token_ids = [self.predict(chunks[chunk][-1]) for chunk in plan.sampled]
        self.accept(plan, token_ids)
        self.drafts = [self.draft(row, end) for row, end in plan.drafting]
        if plan.draft_model:
            self.run_draft_model(plan, plan.draft_model)
        digests = [digest for chunk in chunks for digest in chunk]
        return token_ids, [list(map(Score, digests[each.first :], each.successors)) for each in plan.readouts]

    def place(self, plan):
        """The plan with true positions and ids. The host may plan too far ahead, but never too little."""
        starts, ids, token, depth = list(plan.starts), array("i", plan.token_ids), 0, 0
        for chunk, (row, count) in enumerate(zip(plan.rows, plan.counts)):
            depth = depth + 1 if chunk and plan.rows[chunk - 1] == row else 0
            if ids[token] == IN_FLIGHT:
                position, *upcoming = self.newest[row]
                assert 0 <= starts[chunk] - position - depth <= self.limits.max_drafts
                self.seen["corrected positions"] += starts[chunk] > position + depth
                starts[chunk], ids[token] = position + depth, max(upcoming[depth], 0)
            token += count
        return replace(plan, starts=starts, token_ids=ids)

    def accept(self, plan, token_ids):
        for row, pairs in groupby(zip(plan.sampled, token_ids), lambda pair: plan.rows[pair[0]]):
            samples, draft = list(pairs), self.newest.get(row, [])[2:]
            wrong = (i for i in range(len(samples) - 1) if draft[i] != samples[i][1])
            chunk, id_ = samples[next(wrong, -1)]
            self.newest[row] = [plan.starts[chunk] + plan.counts[chunk], id_]

    def draft(self, row, end):
        """A model that drafts writes to the row's slots up to `end`, so nobody else may read those."""
        position, id_ = self.newest[row]
        assert position < end <= self.limits.max_model_len
        digest = self.slots[self.slot(row, position - 1)][1]
        for at in range(position, end):
            self.slots[self.slot(row, at)] = "drafted", None
            self.head[self.slot(row, at - 1)] = None
        for at in range(position, position + self.limits.max_drafts):
            digest = digest_after(digest, id_, self.keys[row].get(at))
            id_ = self.predict(digest)
            if self.rng.random() < self.error_rate:
                id_ = self.rng.choice([-1, (id_ + 1) % VOCAB, (id_ + 1) % VOCAB])
            self.newest[row].append(id_)
        return self.newest[row][2:]

    def run_draft_model(self, plan, own):
        """Before its passes it must have the main model's prefix, whatever it has drafted or skipped."""
        model, new = self.draft_model, [each.row for each in own.admitted]
        for row, start in zip(own.rows, own.starts):
            self.seen["draft model's reuses" if row in new else "caught up again"] += start > 0
        step = StepPlan(admitted=own.admitted, new_blocks=own.new_blocks)
        if own.rows:
            model.run(replace(own, drafting=[]))
            step = StepPlan()
        pairs = list(zip(plan.drafting, own.drafting, strict=True))
        for (row, _), (own_row, _) in pairs:
            position = self.newest[row][0] - 1
            step.add_chunk(own_row, position, [self.slots[self.slot(row, position)][0]], samples=False)
        if pairs:
            model.run(step)
        for (row, _), (own_row, end) in pairs:
            newest, *ids = self.newest[row]
            assert model.slots[model.slot(own_row, newest - 1)] == self.slots[self.slot(row, newest - 1)]
            digest, model.aside[own_row] = self.slots[self.slot(row, newest - 1)][1], []
            for position, id_ in enumerate(ids[: plan.num_passes], newest):
                digest = digest_after(digest, max(id_, 0), self.keys[row].get(position))
                model.slots[model.slot(own_row, min(position, end - 1))] = max(id_, 0), digest
                model.aside[own_row].append(digest)

    def run_head(self, plan):
        """A token stores the head's entry of the position before it, unless that came from the cache."""
        first = {(each.row, plan.starts[plan.rows.index(each.row)]) for each in plan.admitted}

        def entry(row, position):
            return self.slots[self.slot(row, position - 1)][1], self.slots[self.slot(row, position)][0]

        for row, start, count in zip(plan.rows, plan.starts, plan.counts):
            for position in range(start + ((row, start) in first), start + count):
                self.head[self.slot(row, position - 1)] = entry(row, position)
        for row, start, count in zip(plan.rows, plan.starts, plan.counts):
            assert all(self.head[self.slot(row, p - 1)] == entry(row, p) for p in range(1, start + count))

    def run_windows(self, plan, chunks, written):
        """Each group stores into the same memory as the full layers, and reads as far back as it may."""
        size, groups, tail = self.limits.block_size, self.limits.window_groups, self.limits.window_tail
        self.window_tables |= {admission.row: {} for admission in plan.admitted}
        for row, first, blocks in plan.new_window_blocks:
            self.seen["reused tails"] += first > 0 and not self.window_tables[row]
            self.window_tables[row] |= {divmod(first * groups + i, groups): b for i, b in enumerate(blocks)}

        def slot(row, position, group):
            return self.window_tables[row][position // size, group], position % size

        for row, start, digests in zip(plan.rows, plan.starts, chunks):
            for (position, digest), group in product(enumerate(digests, start), range(groups)):
                at = slot(row, position, group)
                assert at not in written
                written.add(at)
                self.slots[at] = f"group {group}", digest
        for row, start, count in zip(plan.rows, plan.starts, plan.counts):
            for position in range(start + count):
                id_, digest = self.slots[self.slot(row, position)]
                assert id_ in range(VOCAB)
                for group in range(groups if position >= (start // size - tail) * size else 0):
                    assert self.slots[slot(row, position, group)] == (f"group {group}", digest)

    def run_states(self, plan, chunks, prefixes):
        """Only a row's first chunk changes its state. The drafted tokens after it are kept aside."""
        sources, written = dict(plan.restored_states), [copy for _, _, copy in plan.saved_states]
        assert len(set(written)) == len(written) and not set(written) & set(sources.values())
        assert all(self.limits.max_num_seqs <= copy < self.limits.cache_sizes["state"] for copy in written)
        self.seen["restored states"] += len(sources)
        lengths = {}
        for row, indices in groupby(range(len(chunks)), plan.rows.__getitem__):
            first, *drafted = indices
            state, start = self.states[sources.get(row, row)], plan.starts[first]
            assert len(state) <= start and (state + self.aside[row])[:start] == prefixes[row]
            lengths[row] = len(state), start
            self.states[row] = prefixes[row] + chunks[first]
            self.aside[row] = [digest for index in drafted for digest in chunks[index]]
        for row, position, copy in plan.saved_states:
            if lengths[row][0] <= position < len(self.states[row]):  # the host may ask too early or too late
                self.states[copy] = self.states[row][:position]
                self.seen["states saved from a draft"] += position < lengths[row][1]


class Simulation:
    """It is the engine's executor, and `run` stands for the device."""

    def __init__(
        self, limits, prefix_caching=True, cache_aware=True, run=None, drafts=None, caches=(), device=None
    ):
        self.assembly = Assembly(limits, prefix_caching, cache_aware, drafts)
        self.engine = Engine(self, self.assembly)
        self.scheduler, self.pool, self.counters = (
            self.engine.scheduler,
            self.assembly.pool,
            self.engine.counters,
        )
        self.scheduler.caches = [*self.scheduler.caches, *caches]
        self.device, self.run = (
            device,
            run or (device.run if device else lambda plan: ([0] * len(plan.sampled), [])),
        )
        self.admitted = []

    def forward(self, plan):
        by_row = {request.row: request for request in self.scheduler.running}
        self.admitted += [by_row[admission.row] for admission in plan.admitted]
        self.results = self.run(plan)

    def sample(self, masks):
        result = StepResult(self.results[0], {}, self.results[1], self.device.drafts if self.device else ())
        return lambda: result

    def complete(self, prompts, num_generated=1):
        requests = [Request(array("i", prompt), PARAMS, len(prompt) + num_generated) for prompt in prompts]
        self.engine.add(requests)
        while not self.engine.is_idle:
            self.engine.step()
        assert self.pool.num_free == self.scheduler.limits.num_blocks
        return requests


def tokens(rng, count):
    return rng.choices(range(50_000), k=count)


def random_limits(rng, **more):
    block_size, num_blocks = rng.choice([1, 2, 3, 4]), rng.choice([3, 5, 8, 12, 32, 32])
    length = min(block_size * num_blocks, rng.choice([8, 24, 24]))
    if groups := more.get("groups"):  # often just enough for the longest request
        num_blocks += groups * min(more["tail"] + 2, num_blocks)
    return limits_of(rng.randint(1, 6), rng.choice([1, 2, 5, 40, 40]), length, block_size, num_blocks, **more)


def random_request(rng, earlier, max_model_len, callers):
    length = rng.randint(1, rng.choice([max_model_len - 1, max_model_len // 2]))
    like = rng.choice(earlier) if earlier else None
    stem = like.token_ids[: rng.choice([length, rng.randint(0, length)])].tolist() if like else []
    index = like.noise_key if like and rng.random() < 0.7 else rng.randrange(len(KEYS))
    ids = array("i", stem + rng.choices(range(VOCAB), k=length - len(stem)))
    return Request(
        ids,
        PARAMS,
        max_length=rng.randint(length + 1, max_model_len),
        stop_ids=frozenset([EOS] if rng.random() < 0.5 else []),
        noise_key=index,
        next_scored=1 if length > 1 and rng.random() < 0.3 else None,
        keys=KEYS[index],
        caller=rng.choice(callers),
    )


def simulate(rng, limits, callers=(None,), error_rate=0, **options):
    """Random traffic must give each request its plain result, and leak nothing. Returns what happened."""
    if policy := options.get("drafts"):
        limits = limits._replace(max_drafts=policy.max_count)
        if policy.pass_cost and not limits.lookahead:  # a draft model, which may have too little of anything
            sizes = rng.randint(1, 4), rng.choice([4, 40]), limits.max_model_len, limits.block_size
            own = limits_of(*sizes, blocks=rng.choice([4, 12, 60]), copies=rng.choice([None, None, 0]))
            limits = limits._replace(draft_model=own._replace(max_drafts=policy.max_count))
    device = Device(limits, error_rate)
    simulation = Simulation(limits, device=device, **options)
    engine, scheduler, pool = simulation.engine, simulation.scheduler, simulation.pool
    paged, requests, scored = scheduler.caches[bool(limits.window_groups)], [], set()
    windows = scheduler.caches[0]._running if limits.window_groups else {}
    for _ in range(3000):
        if len(requests) < 20 and rng.random() < 0.3:
            batch = [
                random_request(rng, requests, limits.max_model_len, callers) for _ in range(rng.randint(1, 5))
            ]
            scored.update(request for request in batch if request.next_scored)
            engine.add(batch)
            requests += batch
        unfinished = [request for request in requests if not request.finish_reason]
        if len(requests) >= 20 and not unfinished:
            break
        if unfinished and rng.random() < 0.04:
            victim = rng.choice(unfinished)
            victim.error = rng.choice([None, "NaN"]) if victim in scheduler.running else None
            engine.cancel([victim])
        if rng.random() < 0.01:
            rng.choice([scheduler.clear_prefix_cache, engine.drop_cache])()
        engine.step()
        assert paged.tables.keys() == scheduler.running.keys()
        held = set().union(*paged.tables.values(), *(each.blocks for each in windows.values()))
        assert len(held) + pool.num_free == limits.num_blocks

    assert not (len(scheduler.waiting) or pool._wanted_hashes or getattr(scheduler.waiting, "demand", None))
    assert sorted(pool.allocate(limits.num_blocks)) == list(range(limits.num_blocks))
    for cache in scheduler.caches:
        assert not (getattr(cache, "_running", None) or getattr(cache, "held", None))
        if isinstance(cache, DraftCache):
            assert cache.pool.num_free == limits.draft_model.num_blocks
        if copies := getattr(cache, "copies", None):
            assert copies.num_pinned == 0
            cache.clear()
            assert sorted(copies._empty) == list(range(limits.max_num_seqs, limits.cache_sizes["state"]))
    for request in requests:
        ids, expected = request.token_ids.tolist(), run_alone(request)
        if request.finish_reason == "cancelled":
            assert ids == expected[: len(ids)]
        else:
            assert request.finish_reason and ids == expected
            scores = list(zip(digests_of(ids, request.keys), ids[1 : request.prompt_length]))
            assert request.prompt_logprobs == (scores if request in scored else [])
    return {**vars(simulation.counters), **device.seen}
