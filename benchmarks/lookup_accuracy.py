"""What reordering does to answers: generated look-up questions, each answered by one of its documents.

python -m benchmarks.lookup_accuracy
"""

from random import Random

from benchmarks.quality import is_right
from benchmarks.report import Report
from benchmarks.script import Setup, make_parser, run_script
from benchmarks.tables import Column, table
from nanovllm import SamplingParams
from nanovllm.options import checks

NAMES = "Alice", "Bruno", "Carmen", "David"  # a topic is a person, with a document for each fact
FACTS = [
    ("{} works in room {}.", "In which room does {} work?"),
    ("{} has the locker with the number {}.", "What is the number of {}'s locker?"),
    ("{} scored {} points in the quiz.", "How many points did {} score in the quiz?"),
    ("{} takes bus {} to the office.", "Which bus does {} take to the office?"),
    ("{} has a collection of {} stamps.", "How many stamps does {} have?"),
    ("{} paid {} dollars for a bicycle.", "How much did {} pay for a bicycle?"),
    ("{} wrote a book of {} pages.", "How many pages does {}'s book have?"),
    ("{} planted {} trees last year.", "How many trees did {} plant?"),
    ("{} ran {} miles in the summer.", "How many miles did {} run?"),
    ("{} flew home on flight {}.", "On which flight did {} fly home?"),
]
PICKS = 5
MODES = {
    "as retrieved": {"reorder": False},
    "reordered": {"reorder": True},
    "reordered, annotated": {"reorder": True, "annotate_order": True},
}
COLUMNS = [
    Column("mode", "mode"),
    Column("accuracy", "right", ".1%"),
    Column("gained", "gained", "d"),
    Column("lost", "lost", "d"),
    Column("hit_rate", "hit rate", ".1%"),
]


def make_questions(count: int, seed: int = 0) -> tuple[list[str], list[list[str]], list[str]]:
    """Questions, their documents and their answers. As from a fair retriever, the right one tends to lead."""
    rng = Random(seed)
    numbers = {name: dict(zip(FACTS, rng.sample(range(100, 1000), len(FACTS)))) for name in NAMES}
    questions, documents, answers = [], [], []
    for _ in range(count):
        name, facts = rng.choice(NAMES), rng.sample(FACTS, PICKS)
        (asked,) = rng.choices(facts, [1 / rank**2 for rank in range(1, PICKS + 1)])
        questions.append(asked[1].format(name))
        documents.append([fact[0].format(name, numbers[name][fact]) for fact in facts])
        answers.append(str(numbers[name][asked]))
    return questions, documents, answers


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--questions", type=int, default=120, metavar="N", help="default: 120")
    args = parser.parse_args(argv)
    questions, documents, answers = make_questions(checks.integer("--questions", args.questions, 1))
    setup = Setup.from_args(args)
    report = Report("lookup_accuracy", setup, args.json, questions=len(questions))
    params = SamplingParams(temperature=0, max_tokens=24)
    baseline: list[bool] = []
    with setup.engine(setup.options_for()) as llm:
        for mode, options in MODES.items():
            llm.reset_prefix_cache()
            outputs = llm.generate_with_context(
                questions,
                documents,
                params,
                use_tqdm=False,
                system="Answer the question from the facts given, in one short sentence.",
                chat_template_kwargs={"enable_thinking": False},
                **options,
            )["outputs"]
            right = [is_right(output["text"], [answer]) for output, answer in zip(outputs, answers)]
            baseline = baseline or right
            cached = sum(output["num_cached_tokens"] for output in outputs)
            report.add(
                {
                    "mode": mode,
                    "accuracy": sum(right) / len(right),
                    "gained": sum(now > before for now, before in zip(right, baseline)),
                    "lost": sum(now < before for now, before in zip(right, baseline)),
                    "hit_rate": cached / sum(len(output["prompt_token_ids"]) for output in outputs),
                    "answers": [output["text"] for output in outputs],
                }
            )
    print(f"\n{report.title}\n\n{table(report.rows, COLUMNS)}\n\nWrote {report.path}")


if __name__ == "__main__":
    run_script(main)
