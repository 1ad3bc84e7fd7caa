"""What passes and what fails, on a scripted server that says each prompt back."""

import json
import sys
from pathlib import Path

import pytest
from support.stand_in import eventually

from ttbundle.runtime.bundle import PLAN
from ttbundle.runtime.engine.tasks import TASKS

CITY = {"type": "object", "required": ["city"], "properties": {"city": {"type": "string"}}}
TOOL = {"name": "weather", "parameters": CITY}
GOOD = {"name": "good", "prompt": "hello", "expect": "^hel+o$"}


def python(code):
    return [sys.executable, "-S", "-c", code]


def gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def test_each_kind_of_entry_is_judged_and_no_failure_hides_another(site, serve):
    cases = {
        "pattern": ({"prompt": "Lyon", "expect": "Paris"}, "does not match /Paris/"),
        "error": ({"prompt": "crash", "expect": "."}, "answered 500"),
        "shape": ({"prompt": "garble", "expect": "."}, "did not answer as vLLM does"),
        "trickle": ({"prompt": "trickle", "expect": ".", "timeout": 0.1}, "timed out after 0.1 s"),
        "backtrack": ({"prompt": "a" * 60 + "!", "expect": "(a+)+$", "timeout": 0.1}, "timed out"),
        "misfit": ({"prompt": '{"city": 3}', "json_schema": CITY}, "at $.city, 3 is not of type"),
        "prose": ({"prompt": "Paris", "json_schema": {}}, "is not JSON"),
        "nan": ({"prompt": "NaN", "json_schema": {"type": "number"}}, "is not JSON"),
        "dangling": ({"prompt": "{}", "json_schema": {"$ref": "#/$defs/none"}}, "leads nowhere"),
        "astray": ({"prompt": "{}", "json_schema": CITY | {"$ref": "#/required"}}, "leads nowhere"),
        "uncalled": ({"prompt": "no call", "tool": TOOL}, "did not call weather"),
        "arguments": ({"prompt": "{}", "tool": TOOL}, "'city' is a required property"),
        "value": ({"prompt": '{"city": "Lyon"}', "tool": TOOL, "expect": "Rome"}, "does not match"),
        "exit": ({"command": python("raise SystemExit(3)")}, "exited with 3"),
        "absent": ({"command": ["./no such program"]}, "`'./no such program'` could not start"),
        "json": ({"prompt": '{"city": "Rome"}', "json_schema": CITY, "expect": "Rome"}, ""),
        "tool": ({"prompt": '{"city": "Rome"}', "tool": TOOL, "expect": "Rome"}, ""),
        "command": ({"command": ["true"]}, ""),
    }
    site.entries(*({"name": name, **entry} for name, (entry, _) in cases.items()))
    assert site.smoke("--url", serve().url) == 1
    for name, (_, problem) in cases.items():
        result = json.loads((site.results / "entries" / f"{name}.json").read_text())
        assert result["state"] == ("failed" if problem else "passed"), result
        assert problem in result["detail"]
    assert site.markers == ["FAILED"]


def test_a_spec_with_no_entries_gets_the_built_in_ones_and_figures(site, serve):
    site.smoke("--url", serve().url)
    assert (site.states["capital"], site.states["json"]) == ("passed", "skipped")
    assert "tool" not in site.states
    figures = site.run["figures"]
    assert figures["seconds_to_first_token"] >= 0 and figures["tokens_per_second"] > 0
    assert figures["seconds_to_ready"] is None


def test_a_model_with_no_chat_template_is_asked_to_continue_the_prompt(site, serve):
    site.entries({"name": "base", "prompt": "The capital is", "expect": "Paris"})
    assert site.smoke("--url", serve(chat_template=False).url) == 0


def test_a_base_model_gets_series_to_continue(site, serve):
    site.smoke("--url", serve(chat_template=False).url)
    assert site.run["server"]["task"] == "completion" and [*site.found] == ["count", "months", "_speed"]


def rows(key, field, *values):
    return {key: [{"index": index, field: value} for index, value in enumerate(values)][::-1]}


@pytest.mark.parametrize(
    ("task", "right", "wrong"),
    [
        (
            "embedding",
            rows("data", "embedding", [1, 0], [0, 9], [1, 1]),
            rows("data", "embedding", [1, 0], [1, 1], [2, 9]),
        ),
        ("reranking", rows("results", "relevance_score", -9, 3), rows("results", "relevance_score", 1, 1)),
        ("transcription", {"text": " The capital is Paris."}, {"text": " Thank you."}),
        ("pooling", rows("data", "data", [0.1, 0.9]), rows("data", "data", [0.1, None])),
    ],
)
def test_a_model_that_generates_nothing_gets_a_test_of_its_task(site, serve, task, right, wrong):
    for answer, state in ((right, "passed"), (wrong, "failed")):
        code = site.smoke("--url", serve(only={TASKS[task].route: answer}).url)
        assert site.states == {task: state} and code == (state == "failed")


def test_a_long_test_shows_that_it_is_running(site, serve, capfd):
    site.entries({"name": "long", "command": ["sleep", "5.5"]})
    assert site.smoke("--url", serve().url) == 0
    assert "] running the test long" in capfd.readouterr().err


def test_every_bad_entry_of_any_tier_is_named_before_anything_runs(site, serve, tmp_path):
    touch = {"name": "first", "command": ["touch", str(tmp_path / "ran")]}
    site.entries(touch, GOOD | {"expect": "(", "tier": "full"}, GOOD | {"name": "../up"}, touch)
    server = serve()
    assert site.smoke("--url", server.url) == 2
    for problem in ("smoke[1].expect", "smoke[2].name", "2 tests are named first"):
        assert problem in site.run["error"]
    assert not server.seen and not (tmp_path / "ran").exists()


def test_the_full_tier_includes_the_pr_tier(site, serve):
    site.entries(GOOD, GOOD | {"name": "slow", "tier": "full"})
    for tier, slow in (("pr", "skipped"), ("full", "passed")):
        assert site.smoke("--url", serve().url, "--tier", tier) == 0
        assert (site.states["good"], site.states["slow"]) == ("passed", slow)


@pytest.mark.parametrize(
    ("tier", "entry"), [("pr", {"tier": "full"}), ("pr", {"min_chips": 1}), ("full", {"min_chips": 2})]
)
def test_a_run_in_which_nothing_ran_fails(site, serve, tier, entry):
    site.entries(GOOD | entry)
    assert site.smoke("--url", serve().url, "--tier", tier) == 1
    assert "nothing ran" in site.run["error"] and site.markers == ["FAILED"]


def test_min_chips_counts_the_servers_mesh_or_else_the_specs(site, serve):
    site.entries(GOOD | {"min_chips": 2}, GOOD | {"name": "four", "min_chips": 4})
    plan = json.loads((site.bundle / PLAN).read_text())
    plan["profiles"]["default"]["mesh"] = "N300"
    (site.bundle / PLAN).write_text(json.dumps(plan | {"kind": "tenstorrent"}))
    for headers, four in (({}, "skipped"), ({"x-ttbundle-mesh": "P150x4"}, "passed")):
        assert site.smoke("--url", serve(headers=headers).url) == 0
        assert (site.states["good"], site.states["four"]) == ("passed", four)


def test_a_command_gets_its_words_as_they_are_and_the_servers_address(site, serve):
    names = "OPENAI_BASE_URL", "OPENAI_API_KEY", "TTBUNDLE_SMOKE_MODEL"
    show = python(f"import os, sys; print(sys.argv[1], *(os.environ[name] for name in {names}))")
    site.entries({"name": "show", "command": [*show, "$(id); *"]})
    server = serve()
    assert site.smoke("--url", server.url, OPENAI_API_KEY="the user's own") == 0
    assert site.found["show"]["output"] == f"$(id); * {server.url}/v1 none tiny\n"


@pytest.mark.parametrize(("ending", "state"), [("wait", "failed"), ("exit 0", "passed")])
def test_nothing_of_a_commands_process_group_outlives_it(site, serve, ending, state):
    script = f"(trap '' TERM; exec sleep 600) & echo $!; {ending}"
    site.entries({"name": "family", "command": ["sh", "-c", script], "timeout": 1})
    site.smoke("--url", serve().url)
    assert site.states["family"] == state
    eventually(lambda: gone(int(site.found["family"]["output"])), 5)


def test_a_flood_of_output_is_bounded_and_keeps_its_end(site, serve):
    site.entries({"name": "flood", "command": python("print('x' * 5_000_000, 'the end')")})
    assert site.smoke("--url", serve().url) == 0
    assert site.found["flood"]["output"].endswith("the end\n")
    assert (site.results / "run.json").stat().st_size < 50_000
