"""`--against`: how often two servers choose the same next token after the same tokens.

Comparing two finished texts would not work: once a near-tie goes the other way, all the rest differs. So the
reference generates its continuations first, and after each mismatch the model under test resumes from the
reference's tokens (teacher forcing). That also means that the two servers never have to run at once.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.engine.tasks import COMPLETION
from ttbundle.smoke.results import FAILED, PASSED, Result, verdict
from ttbundle.smoke.servers import GREEDY, Server, time_limit

# Many short continuations: a long greedy one falls into repeating itself, which any model can follow.
TOKENS = 16
PROMPTS = (
    "The old lighthouse keeper opened the door and",
    "Photosynthesis is the process by which",
    "def merge_sorted(left, right):\n    ",
    "In 1789, the people of Paris",
    "To make a good tomato soup, first",
    "Dear Ms. Okafor,\n\nThank you for your letter. We",
    "The main difference between TCP and UDP is",
    "A train covers 180 km in 2 hours. To find its speed,",
    "La ville de Lyon est connue pour",
    "SELECT name, COUNT(*) FROM",
    "The court ruled on Tuesday that",
    "Patients with high blood pressure should",
    "When interest rates rise, bond prices",
    "She had never seen the sea before, so",
    "Der schnellste Weg zum Bahnhof",
    "Jazz began in New Orleans, where",
    "Theorem. Every prime greater than 2 is odd. Proof.",
    "#include <stdio.h>\n\nint main(",
    "The best time to plant apple trees is",
    "Mars is colder than Earth because",
    "Q: Why do cats purr?\nA:",
    "With ten minutes left in the final, the goalkeeper",
    "El libro cuenta la historia de",
    "I would not recommend this hotel. The",
)
_REQUEST_SECONDS = 1800
_FEWEST_TOKENS = 64


class Continuation(NamedTuple):
    """The tokens of a prompt, and those that a model chose after them."""

    prompt: Sequence[int]
    tokens: Sequence[int]


Prompts = Sequence[str] | Sequence[Sequence[int]]
Generate = Callable[[Prompts, int], Sequence[Continuation]]
"""A function that continues each prompt, given as text or as tokens, by up to the given number of tokens."""


def continue_on(server: Server, prompts: Prompts, count: int) -> list[Continuation]:
    """Continue each prompt greedily on a server."""
    if not server.task.generates:
        raise BadUsage(f"a model for {server.task.name} has no tokens to compare", "Drop --against.")

    def read(answer: Any) -> list[Continuation]:
        choices = {choice["index"]: choice for choice in answer["choices"]}
        in_order = (choices[index] for index in range(len(prompts)))
        return [Continuation(list(each["prompt_token_ids"]), list(each["token_ids"])) for each in in_order]

    fields = GREEDY | {"prompt": prompts, "max_tokens": count, "return_token_ids": True}
    with time_limit(_REQUEST_SECONDS):
        return server.ask(COMPLETION.route, fields, read)


def matches(reference: Sequence[Continuation], generate: Generate) -> list[list[bool]]:
    """Tell for each token of the reference whether `generate` chooses it too, given all that came before."""
    found: list[list[bool]] = [[] for _ in reference]
    answers = dict(enumerate(generate(PROMPTS, TOKENS)))
    if [answer.prompt for answer in answers.values()] != [each.prompt for each in reference]:
        raise Failure(
            "the two servers split the same text into different tokens",
            "They have different tokenizers, so they are not the same model.",
        )
    while True:
        for index, answer in answers.items():
            wanted = reference[index].tokens[len(found[index]) :]
            for token, chosen in zip(wanted, answer.tokens or [-1], strict=False):
                found[index].append(token == chosen)
                if token != chosen:
                    break
        left = {index: len(reference[index].tokens) - len(found[index]) for index in answers}
        if not (unfinished := [index for index, count in left.items() if count]):
            return found
        prefixes = [[*reference[each].prompt, *reference[each].tokens[: -left[each]]] for each in unfinished]
        answers = dict(zip(unfinished, generate(prefixes, max(left.values())), strict=True))


def compare(reference: Sequence[Continuation], generate: Generate, least: float, other: str) -> Result:
    """Pass if `generate` picks at least the fraction `least` of the tokens of the reference `other`."""
    compared = sum(len(each.tokens) for each in reference)
    if compared < _FEWEST_TOKENS:
        return verdict(f"{other} wrote only {compared} tokens, which is too few to compare")
    found = matches(reference, generate)
    same = sum(map(sum, found))
    rows = [
        f"{''.join('.' if hit else 'x' for hit in row):<{TOKENS}}  {prompt!r}"
        for row, prompt in zip(found, PROMPTS, strict=True)
    ]
    detail = (
        f"{same} of {compared} greedy tokens ({same / compared:.1%}) agree with {other}; {least:.1%} must"
    )
    output = "\n".join(["One mark a token, x where they differ:", *rows])
    figures = {"agreement": round(same / compared, 4), "min_agreement": least}
    return Result("", PASSED if same / compared >= least else FAILED, 0, detail, output, figures)
