"""plan_contexts, judged by what an unbounded prefix cache would serve."""

import random
import subprocess
import sys
from array import array
from collections import Counter
from itertools import combinations, pairwise

import pytest

from benchmarks.workloads import make_workload
from nanovllm import SamplingParams, plan_contexts
from nanovllm.engine.request import Request, extend_block_hashes
from nanovllm.engine.waiting import PrefixOrder


def served(orders, lengths=None, cached=()):
    seen = {tuple(order[:end]) for order in cached for end in range(len(order) + 1)}
    tokens = 0
    for order in orders:
        for end, id_ in enumerate(order, 1):
            tokens += (lengths[id_] if lengths else 1) * (tuple(order[:end]) in seen)
            seen.add(tuple(order[:end]))
    return tokens


def random_batch(rng, ids):
    return [rng.choices(ids, k=rng.randrange(7)) for _ in range(rng.randrange(12))]


def test_the_example_of_the_docs():
    lengths = {"A": 500, "B": 400, "C": 300, "D": 200, "E": 100}
    plan = plan_contexts([list("CAB"), list("DEA"), list("BDA"), list("EAD")], lengths)
    assert (plan.documents, plan.order) == (
        [list("ABC"), list("ADE"), list("ABD"), list("ADE")],
        [0, 2, 1, 3],
    )
    assert served(plan.documents, lengths) == 2200


def test_a_plan_only_permutes_and_keeps_sharers_together():
    rng, ids = random.Random(0), [0, "0", b"0", (0,), None, 1.5, frozenset(), -1]
    for _ in range(400):
        retrieved, lengths = random_batch(rng, ids), {id_: rng.randrange(4) for id_ in ids}
        before = [list(each) for each in retrieved]
        plan = plan_contexts(retrieved, lengths, cached=random_batch(rng, [*ids, "gone"]))
        assert retrieved == before
        assert list(map(Counter, plan.documents)) == list(map(Counter, retrieved))
        assert sorted(plan.order) == list(range(len(retrieved)))
        # In the plan's order, a cache of one prompt serves as much as an unbounded one.
        plan = plan_contexts(retrieved)
        ordered = [plan.documents[index] for index in plan.order]
        assert sum(served([b], cached=[a]) for a, b in pairwise(ordered)) == served(ordered)


def test_small_batches_save_what_exhaustive_greedy_joining_saves():
    rng = random.Random(1)
    for _ in range(200):
        lengths = [rng.randrange(1, 10**9) for _ in range(24)]
        retrieved = [rng.sample(range(24), 14) for _ in range(4)]
        groups, saved = list(map(set, retrieved)), 0
        while len(groups) > 1:
            tokens, a, b = max(
                (sum(lengths[id_] for id_ in groups[a] & groups[b]), a, b)
                for a, b in combinations(range(len(groups)), 2)
            )
            groups[a] &= groups.pop(b)
            saved += tokens
        assert served(plan_contexts(retrieved, lengths).documents, lengths) == saved


@pytest.mark.parametrize("everywhere", [[], [200]])
def test_rag_reuses_over_55_percent(everywhere):
    parts = make_workload("rag").retrieval
    lengths = [*map(len, parts.documents), 500]
    retrieved = [ids + everywhere for ids in parts.retrieved]
    tokens = served(plan_contexts(retrieved, lengths).documents, lengths) - 255 * 500 * len(everywhere)
    assert tokens >= 0.55 * sum(lengths[id_] for ids in parts.retrieved for id_ in ids)


def test_what_is_not_shared_keeps_its_ranking():
    plan = plan_contexts([[3, 1, 2], [], [9, "x", 7, 8], [6, 5, "x"]])
    assert plan.documents == [[3, 1, 2], [], ["x", 9, 7, 8], ["x", 6, 5]]


def test_copies_are_shared_and_equal_ids_keep_their_type():
    plan = plan_contexts([["a", 1, 1], [True, "b", 1.0]])
    assert repr(plan.documents) == "[[1, 1, 'a'], [True, 1.0, 'b']]"


def test_cached_orders_are_followed_only_where_that_pays():
    assert plan_contexts([[1, 2, 3], [4, 1, 5]], cached=[[3, 2, 9], [5, 4]]).documents == [
        [3, 2, 1],
        [5, 4, 1],
    ]
    assert plan_contexts([[9, 1, 2], [2, 1, 8]], cached=[[9]]).documents == [[1, 2, 9], [1, 2, 8]]
    rng = random.Random(2)
    for _ in range(100):
        earlier = random_batch(rng, range(9))
        again = [rng.sample(ids, len(ids)) for ids in earlier]
        assert served(plan_contexts(again, cached=earlier).documents, cached=earlier) == sum(map(len, again))


def test_a_deep_tree_needs_no_recursion():
    plan = plan_contexts([[index, "all"] for index in range(3000)])
    assert served(plan.documents) == 2999


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((None,), "retrieved must be a list"),
        ((["abc"],), r"retrieved\[0\] must be a list"),
        (([[[1]]],), "hashable"),
        (([["a"]], {}), "no entry for the document 'a'"),
        (([["a"]], {"a": -1}), "at least 0"),
    ],
)
def test_bad_input_names_its_cause(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        plan_contexts(*arguments)


def test_the_wanted_keys_are_exactly_those_of_the_waiting_prompts():
    rng, order, waiting = random.Random(3), PrefixOrder((), wanted := Counter()), []
    for _ in range(1500):  # enough arrivals for several trees
        request = Request(array("i", rng.choices(range(3), k=rng.randrange(6))), SamplingParams(), 9)
        extend_block_hashes(request.block_hashes, request.token_ids, 1)
        order.add([request])
        waiting.append(request)
        while len(waiting) > rng.randrange(20, 60):
            order.remove(waiting.pop(rng.randrange(len(waiting))))
        assert set(wanted) == {key for each in waiting for key in each.block_hashes}


def test_it_imports_no_torch():
    code = "import sys, nanovllm; nanovllm.plan_contexts([[1]]); assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
