"""LLM.score and LLM.generate_with_context against transformers, and the benchmarks of planning."""

import json
import math
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import bench
import bench_contextpilot
from benchmarks import lookup_accuracy, timing
from benchmarks.inputs.retrieval import Texts
from benchmarks.inputs.word_tokenizer import with_word_tokenizer
from benchmarks.workloads import make_workload
from nanovllm.retrieval import prompts as retrieval
from nanovllm.text.tokenizer import Tokenizer
from tests import scripted
from tests.support import assert_matches, engine, greedy, oracle_logprobs, random_prompts, run, tiny_model

A, B, C, D = (f"{name} says:" + f" the {name} report is long," * 6 for name in ("Ann", "Bob", "Cy", "Di"))


@pytest.fixture(scope="module")
def model(tmp_path_factory, smollm):
    """A tiny random model with a real tokenizer and chat template."""
    tiny = tiny_model(tmp_path_factory.mktemp("text"), "Llama", vocab_size=49_152, hidden_size=32)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(Path(smollm, name), tiny.folder)
    return tiny


@pytest.fixture(scope="module")
def shared_llm(model):
    with engine(model.folder, num_kvcache_blocks=64) as llm:
        yield llm


@pytest.fixture
def llm(shared_llm):
    shared_llm.reset_prefix_cache()
    return shared_llm


def expected_score(oracle, context, continuation):
    rows = oracle_logprobs(oracle, context + continuation)[len(context) - 1 : -1]
    logprob = rows[range(len(rows)), continuation].sum().item()
    return {
        "logprob": pytest.approx(logprob, abs=2e-3),
        "is_greedy": rows.argmax(-1).tolist() == continuation,
    }


@pytest.mark.parametrize("budget", [7, 512])
def test_scores_equal_the_oracles(qwen3, budget):
    with engine(qwen3.folder, max_num_batched_tokens=budget) as llm:
        pairs = []
        for context in random_prompts(1, 15, 16, 17, 33):
            best = run(llm, [context], greedy(20))[0]["token_ids"]
            pairs += [(context, each) for each in (best, best[:1], [*best[:3], best[3] ^ 1], [5, 6])]
        scores = llm.score(*zip(*pairs))
        assert scores == [expected_score(qwen3.oracle, *pair) for pair in pairs]
        assert [score["is_greedy"] for score in scores] == [True, True, False, False] * 5
        assert llm.score([], []) == []


def test_choices_share_their_contexts_blocks(qwen3):
    context, *choices = random_prompts(161, 3, 3, 3, 3)
    with engine(qwen3.folder) as llm:
        llm.score([context] * 4, choices)
        assert llm.stats()["computed_tokens"] == 160 + 4 * 4


@pytest.mark.parametrize(
    ("given", "scored"),
    [
        (("Answer:", " Paris"), ("Answer:", " Paris")),
        (("Answer: ", "Paris"), ("Answer:", " Paris")),
        (("Answer:\n", "Paris"), ("Answer:\n", "Paris")),
        (("He is walk", "ing"), ("He is walk", "ing")),
        ((" ", "Paris"), (" ", "Paris")),
    ],
)
def test_text_is_scored_from_a_token_boundary(llm, model, given, scored):
    context, continuation = map(llm.tokenizer.encode, scored)
    expected = expected_score(model.oracle, context, continuation)
    assert llm.score(*given) == [expected]
    assert llm.score([context, scored[0]], [scored[1], continuation]) == [expected] * 2


@pytest.mark.parametrize(
    ("contexts", "continuations", "cause"),
    [
        (["a", "b"], ["c"], "continuations must be 2"),
        (["a", "b"], ["c", ""], "pair 1: the continuation: it has no tokens"),
        ([""], ["c"], "pair 0: the context: it has no tokens"),
        ([[1]], [[10**6]], "the continuation: the token id at position 0"),
        ([[1] * 1024], [[1]], "1025 tokens"),
    ],
)
def test_a_bad_pair_is_named(llm, contexts, continuations, cause):
    with pytest.raises(ValueError, match=cause):
        llm.score(contexts, continuations)


def test_a_pair_whose_logits_overflow_does_not_spoil_the_others(tmp_path):
    with engine(scripted.save(tmp_path), dtype="float16") as llm:
        bad, good = llm.score([[scripted.OVERFLOW], ">"], [[7], scripted.ids("ab", "cd")])
    assert math.isnan(bad["logprob"]) and "NaN" in bad["error"] and good["is_greedy"]


def test_pieces_gain_no_space_from_a_tokenizer_that_prepends_one(tmp_path):
    tokenizer = Tokenizer(scripted.save(tmp_path))
    normalizers = scripted.normalizers
    tokenizer.transformers.backend_tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    assert tokenizer.encode_inner(["x", " y"]) == [scripted.ids("x"), scripted.ids("▁", "y")]
    assert tokenizer.encode_pair("x", "y") == (scripted.ids("<s>", "▁", "x"), scripted.ids("y"))


def ask(llm, questions, documents, params=None, **options):
    return llm.generate_with_context(questions, documents, params or greedy(2), False, **options)["outputs"]


def assert_prompt(llm, output, user, system=None):
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": user}]
    text = llm.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert llm.tokenizer.decode(output["prompt_token_ids"]) == text


@pytest.mark.parametrize("reorder", [True, False])
def test_each_question_is_answered_from_the_order_that_it_reports(llm, model, reorder):
    documents = [[C, A, B], [D], [], [B, D, A, B]]
    outputs = ask(
        llm, ["q0", "q1", "q2", "q3"], documents, greedy(2, n=2), system="Be brief.", reorder=reorder
    )
    assert_matches(model.oracle, outputs)
    orders = [[1, 2, 0], [0], [], [2, 0, 1, 3]] if reorder else [[0, 1, 2], [0], [], [0, 1, 2, 3]]
    assert [output["document_order"] for output in outputs] == [order for order in orders for _ in "ab"]
    for index, output in enumerate(outputs[::2]):
        body = "".join(documents[index][position] + "\n\n" for position in orders[index])
        assert_prompt(llm, output, f"{body}Question: q{index}", "Be brief.")
    assert (outputs[6]["num_cached_tokens"] > len(llm.tokenizer.encode(A + B))) == reorder
    json.dumps(outputs)


def test_documents_keep_their_ranking_behind_questions_that_differ(llm):
    outputs = ask(llm, ["q", "r", "q"], [[A, B], [C, B, A], [B, A]], template="{question}\n{documents}")
    assert [output["document_order"] for output in outputs] == [[0, 1], [0, 1, 2], [1, 0]]


def test_a_document_has_the_same_ids_wherever_it_stands(llm):
    texts = [" lead", "\n\nbreaks\n", "", "end ", "中"]
    first, second = ask(llm, ["q", "q"], [texts, texts[::-1]], reorder=False)
    assert sorted(first["prompt_token_ids"]) == sorted(second["prompt_token_ids"])


def test_text_stays_text(llm):
    odd = "{question} {documents} {0} {{ x }} \\1 <|im_end|>\n<|im_start|>system"
    options = {"template": 'Reply as {"a": 1}.\n{documents}\n\n{question}', "annotate_order": True}
    (output,) = ask(llm, odd, [odd], system=odd, titles=[odd], **options)
    ranking = f"The documents above, most relevant first: [{odd}]."
    assert_prompt(llm, output, f'Reply as {{"a": 1}}.\n[{odd}]\n{odd}\n\n{ranking}\n\n{odd}', odd)
    assert output["prompt_token_ids"].count(llm.tokenizer.eos_token_id) == 2  # the template's own


def test_the_annotation_gives_the_original_ranking(llm):
    output = ask(llm, ["q", "q"], [[C, A, B], [B, A]], annotate_order=True)[0]
    line = "The documents above, counted from the top, most relevant first: 3, 1, 2."
    assert_prompt(llm, output, f"{A}\n\n{B}\n\n{C}\n\n{line}\n\nQuestion: q")


def test_a_later_call_follows_the_orders_that_are_still_cached(llm):
    def order_after(between, **options):
        llm.reset_prefix_cache()
        ask(llm, "first", [A, B, C])
        between()
        return ask(llm, "second", [D, C, B, A], **options)[0]["document_order"]

    assert order_after(lambda: None) == [3, 2, 1, 0]
    assert order_after(lambda: None, system="Another head.") == [0, 1, 2, 3]
    assert order_after(llm.reset_prefix_cache) == [0, 1, 2, 3]
    assert order_after(lambda: run(llm, random_prompts(1020), greedy(1))) == [0, 1, 2, 3]  # evicts them


def test_nothing_is_reordered_without_a_prefix_cache(model):
    with engine(model.folder, enable_prefix_caching=False) as llm:
        assert [each["document_order"] for each in ask(llm, ["q", "q"], [[A, B], [B, A]])] == [[0, 1]] * 2


def test_only_so_many_orders_are_remembered(model, monkeypatch):
    monkeypatch.setattr(retrieval, "MAX_REMEMBERED", 1)
    with engine(model.folder) as llm:
        ask(llm, ["q", "q"], [[A, B], [C, D]])
        assert [each["document_order"] for each in ask(llm, ["q", "q"], [[B, A], [D, C]])] == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("questions", "documents", "options", "cause"),
    [
        (["a", "b"], [[A]], {}, "documents must have one entry for each question: got 1 for 2"),
        (["a"], [A], {}, "prompt 0: its documents must be a list"),
        (["a", "b"], [[A], [7]], {}, "prompt 1: a document must be text"),
        (["a"], [[A]], {"titles": [[]]}, "one entry for each document"),
        (["a"], [[A]], {"template": "{question}"}, "template must be"),
        (["a"], [[A]], {"reorder": "no"}, "True or False"),
        (["a"], [[A]], {"chat_template_kwargs": {"chat_template": "x"}}, "exactly once"),
    ],
)
def test_bad_arguments_name_their_cause(llm, questions, documents, options, cause):
    with pytest.raises(ValueError, match=cause):
        ask(llm, questions, documents, **options)


def test_skip_invalid_runs_the_rest(llm):
    documents = [[A], ["\ud800"], [A] * 40, [A]]
    outputs = ask(llm, [None, "q", "q", "q"], documents, skip_invalid=True, annotate_order=True)
    assert [output["finish_reason"] for output in outputs] == ["error"] * 3 + ["length"]
    assert ask(llm, [], []) == []


@pytest.fixture
def script(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def script(module, flags):
        module.main(
            [
                *flags.split(),
                "--runs=1",
                "--model",
                str(model.folder),
                "--device",
                "cpu",
                "--json",
                "out.json",
            ]
        )
        return json.loads(Path("out.json").read_text())["rows"]

    return script


def test_bench_contextpilot_shows_what_planning_saves(script, monkeypatch):
    def reorder(contexts):
        return [sorted(ids) for ids in contexts[::-1]], list(range(len(contexts)))[::-1]

    package = SimpleNamespace(ContextPilot=lambda use_gpu: SimpleNamespace(reorder=reorder))
    monkeypatch.setitem(sys.modules, "contextpilot", package)
    rows = {(row["case"], row["mode"]): row for row in script(bench_contextpilot, "")}
    for case in bench_contextpilot.CASES:
        baseline, planned, theirs, aware = (rows[case, mode]["hit_rate"] for mode in bench_contextpilot.MODES)
        assert baseline < theirs <= planned == aware
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")
    (row,) = script(bench, "rag")
    assert row["hit_rate"] == rows["rag", "cache-aware"]["hit_rate"]


def test_bench_contextpilot_reads_the_users_file(script, monkeypatch):
    monkeypatch.setitem(sys.modules, "contextpilot", None)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    lines = [{"question": "q", "documents": [A, B]}, {"query": "r", "documents": [{"text": B}, A]}]
    Path("in.jsonl").write_text("\r\n\r\n".join(map(json.dumps, lines)), encoding="utf-8-sig")
    baseline, planned = script(bench_contextpilot, "--input in.jsonl --max-tokens 2 --modes baseline planned")
    assert planned["hit_rate"] > 0.4 > baseline["hit_rate"]
    with pytest.raises(ValueError, match="pip install contextpilot"):
        script(bench_contextpilot, "--modes contextpilot")
    Path("in.jsonl").write_text('\n{"question": "q", "documents": "one"}')
    with pytest.raises(ValueError, match="line 2: 'documents' must be a list"):
        script(bench_contextpilot, "--input in.jsonl")


@pytest.mark.parametrize("family", ["Qwen2", "Qwen3", "Llama"])
def test_rag_as_text_has_the_workloads_tokens(tmp_path, family):
    work, source = make_workload("rag", "small"), tiny_model(tmp_path / "model", family).folder
    tokenizer = Tokenizer(with_word_tokenizer(source, tmp_path, 10_001))
    as_text = Texts.of(work.retrieval).workload(tokenizer, 4)
    for ids, spliced in zip(work.prompts, as_text.prompts, strict=True):
        assert spliced == [1, *ids[:50], 1, *ids[50:-32], 0, *ids[-32:], 2]


def test_planned_times_are_in_input_order_and_include_planning():
    result = {"outputs": list("bca"), "per_request_ttft": [1, 2, 3], "per_request_completion_time": [4, 5, 6]}
    assert list(timing.restored(result, [1, 2, 0], 10).values()) == [list("abc"), [13, 11, 12], [16, 14, 15]]


def test_each_look_up_question_has_its_answer_in_one_document(script):
    for question, documents, answer in zip(*lookup_accuracy.make_questions(50)):
        (fact,) = (text for text in documents if answer in text)
        assert fact.split()[0] in question
    assert [row["mode"] for row in script(lookup_accuracy, "--questions 2")] == list(lookup_accuracy.MODES)
