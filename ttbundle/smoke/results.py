"""What a run found, and how that reads as JSON, JUnit XML and Markdown."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any
from xml.etree import ElementTree

from ttbundle.runtime.base.secrets import MASK
from ttbundle.runtime.supervise.logs import plain

FORMAT = 1
RUNNING, PASSED, FAILED, SKIPPED = "running", "passed", "failed", "skipped"
# The built-in tests' names cannot clash with a spec's, which never begin with an underscore.
SPEED, AGAINST = "_speed", "_against"

_FIGURES = {
    "seconds_to_ready": "ready in {:.1f} s",
    "seconds_to_first_token": "first token in {:.2f} s",
    "tokens_per_second": "{:.1f} tokens/s",
    "agreement": "{:.1%} agreement",
}
# Unsafe characters that `plain` leaves: C1 controls, bidirectional overrides, and two that XML forbids.
_UNSAFE = "[\x80-\x9f\u202a-\u202e\u2066-\u2069\ufffe\uffff]"
_LONGEST = 16_000

Figures = Mapping[str, float | None]


@dataclass(frozen=True)
class Result:
    """What one test found. The journal fills in its name and its time."""

    name: str
    state: str
    seconds: float = 0
    detail: str = ""
    output: str = ""
    figures: Figures = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    """One run, as run.json stores it."""

    id: str
    bundle: str
    tier: str
    started_at: float
    state: str = RUNNING
    seconds: float = 0
    server: Mapping[str, Any] = field(default_factory=dict)
    figures: Figures = field(default_factory=dict)
    results: Sequence[Result] = ()
    notes: Sequence[str] = ()
    error: str = ""
    """What failed the run, other than a test."""
    log: Sequence[str] = ()
    """The end of the server's log."""


def verdict(problem: str, output: str = "") -> Result:
    """Return the result of a test that passes if there is no problem."""
    return Result("", FAILED if problem else PASSED, detail=problem, output=output)


def clean(text: str, keys: Iterable[str], longest: int = _LONGEST) -> str:
    """Sanitise untrusted text: replace unsafe characters, mask `keys`, and cut out the middle if too long."""
    text = re.sub(_UNSAFE, "\ufffd", plain(text.encode(errors="replace")))
    spellings = {spelling for key in keys if key for spelling in (key, json.dumps(key)[1:-1])}
    for spelling in sorted(spellings, key=len, reverse=True):
        text = text.replace(spelling, MASK)
    return text if len(text) <= longest else f"{text[: longest // 2]} [...] {text[-longest // 2 :]}"


def as_json(value: Run | Result) -> dict[str, Any]:
    """Return what the file of a run or of a result contains."""
    return {"format": FORMAT, **asdict(value)}


def tally(run: Run) -> str:
    """Say how many tests passed, failed and were skipped."""
    counts = Counter(result.state for result in run.results)
    return ", ".join(f"{counts[state]} {state}" for state in (PASSED, FAILED, SKIPPED))


def figures_line(run: Run) -> str:
    """Say what the run measured."""
    return ", ".join(
        text.format(value) for name, text in _FIGURES.items() if (value := run.figures.get(name)) is not None
    )


def junit(run: Run) -> bytes:
    """Return junit.xml."""
    # Report a run's error as a test case, or a server that never started would look like a clean run.
    whole = [Result("_run", "error", detail=run.error, output="\n".join(run.log))] if run.error else []
    cases, root = [*run.results, *whole], ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=run.bundle, tests=str(len(cases)))
    for name, state in {"failures": FAILED, "errors": "error", "skipped": SKIPPED}.items():
        suite.set(name, str(sum(case.state == state for case in cases)))
    suite.set("time", str(run.seconds))
    properties = ElementTree.SubElement(suite, "properties")
    for name, value in {"id": run.id, "tier": run.tier, **run.figures}.items():
        if value is not None:
            ElementTree.SubElement(properties, "property", name=name, value=str(value))
    for result in cases:
        case = ElementTree.SubElement(
            suite, "testcase", name=result.name, classname=run.bundle, time=str(result.seconds)
        )
        if result.state != PASSED:
            tag = "failure" if result.state == FAILED else result.state
            ElementTree.SubElement(case, tag, message=result.detail)
        if result.output:
            ElementTree.SubElement(case, "system-out").text = result.output
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def _block(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text.rstrip()}\n{fence}"


def summary(run: Run) -> str:
    """Return SUMMARY.md. Untrusted text goes only in fenced blocks, where markup has no effect."""
    rows = [f"| `{result.name}` | {result.state} | {result.seconds:.1f} |" for result in run.results]
    about = [f"{name}: {value}" for name, value in run.server.items()]
    parts = [
        f"# Smoke tests: {run.state}",
        f"Tier {run.tier}: {tally(run)}, in {run.seconds:.1f} s.",
        figures_line(run).capitalize(),
        _block("\n".join([f"bundle: {run.bundle}", *about, f"run: {run.id}", *run.notes])),
        "\n".join(["| Test | Result | Seconds |", "|---|---|--:|", *rows]) if rows else "",
    ]
    if run.error:
        parts += ["## The run failed", _block(run.error)]
    for result in run.results:
        if texts := [_block(text) for text in (result.detail, result.output) if text.strip()]:
            parts += [f"## `{result.name}` {result.state}", *texts]
    if run.state == FAILED and run.log:
        parts += ["## The end of the server's log", _block("\n".join(run.log))]
    return "\n\n".join(filter(None, parts)) + "\n"
