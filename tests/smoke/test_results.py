"""The files that a run leaves, and the page that follows it."""

import base64
import http.client
import json
import re
import sys
from contextlib import closing
from xml.etree import ElementTree

import click
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.bundles import free_port

from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.smoke import results
from ttbundle.smoke.journal import Journal, emptied
from ttbundle.smoke.watch import watch_page

GOOD = {"name": "good", "prompt": "hello", "expect": "hello"}
KEY = 's3cret"key'
AWKWARD = st.lists(
    st.sampled_from(["```", "\n", "\r", "\x1b[31m", "\0", "\x9b", "\ud800", "\uffff", "]]>", "<b>", "|", KEY])
    | st.text(max_size=3)
).map("".join)


@given(AWKWARD)
def test_any_text_stays_text_in_junit_and_the_summary(raw):
    text = results.clean(f"<img>{raw}", [KEY])
    result = results.Result("one", "failed", 0, text, text)
    run = results.Run("id", text, "pr", 0, "failed", results=[result], notes=[text], error=text, log=[text])
    case = ElementTree.fromstring(results.junit(run)).find("testsuite/testcase")
    assert case.find("failure").get("message") == case.findtext("system-out") == text
    # As CommonMark has it, a block ends at the first fence that is at least as long.
    outside = re.sub(r"(?ms)^(`{3,})text\n.*?^ {0,3}\1`* *$", "", results.summary(run))
    assert "<" not in outside and "```" not in outside
    assert KEY not in text and not re.search("[\0-\x08\x0b-\x1f\x7f-\x9f]", text)


def test_junit_counts_what_happened(site, serve):
    site.entries(GOOD, GOOD | {"name": "bad", "expect": "bye"}, GOOD | {"name": "later", "tier": "full"})
    site.smoke("--url", serve().url)
    suite = ElementTree.parse(site.results / "junit.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["4", "1", "0", "1"]
    assert suite.find("testcase[failure]").get("name") == "bad"
    assert "| `bad` | failed |" in (site.results / "SUMMARY.md").read_text()


def test_the_key_reaches_no_file_and_no_screen(site, serve, capfd):
    leak = [sys.executable, "-Sc", "import os; print(os.environ['OPENAI_API_KEY']); raise SystemExit(1)"]
    site.entries({"name": "leak", "command": leak}, {"name": "echo", "prompt": "crash", "expect": "."})
    site.smoke("--url", serve(key=KEY).url, "--json", VLLM_API_KEY=f"{KEY}\n")
    written = [path.read_text() for path in site.results.rglob("*") if path.is_file()]
    assert "s3cret" not in "".join([*written, *capfd.readouterr()])
    assert "********" in site.found["leak"]["output"] and "********" in site.found["echo"]["detail"]


def test_a_command_that_prints_its_environment_leaks_no_token(site, serve):
    site.entries({"name": "env", "command": ["env"]})
    secrets = {"HF_TOKEN": "hf_s3cret_0123", "DB_PASSWORD": "pw12"}
    assert site.smoke("--url", serve().url, **secrets, USE_TOKEN="1", NO_KEY="True") == 0
    assert {"HF_TOKEN=********", "DB_PASSWORD=********", "USE_TOKEN=1", "NO_KEY=True"} <= set(
        site.found["env"]["output"].splitlines()
    )


def test_nothing_of_the_last_run_is_there_while_this_one_runs(site, serve):
    url = serve().url
    site.entries(GOOD)
    assert site.smoke("--url", url) == 0
    assert (site.results / "PASSED").read_text() == f"{site.run['id']}\n"
    site.entries({"name": "look", "command": ["ls", str(site.results)]})
    site.smoke("--url", url)
    assert site.found["look"]["output"] == ""


@pytest.mark.parametrize("mistake", [("--tier", "ful"), ("--tire", "full"), ("--url",)])
@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_mistyped_command_leaves_no_old_marker(site, serve, tmp_path, mistake, elsewhere):
    site.entries(GOOD)
    site.results = tmp_path / "out" if elsewhere else site.results
    output = ("-o", site.results) if elsewhere else ()
    assert site.smoke(*output, "--url", serve().url) == 0
    with pytest.raises(click.UsageError):
        site.smoke(*output, *mistake)
    assert site.markers == []


def test_a_mistyped_option_leaves_the_results_of_the_bundle_that_it_names(site, other, serve):
    other.entries(GOOD)
    assert other.smoke("--url", serve().url) == 0
    with pytest.raises(click.UsageError):
        site.smoke("--agianst", other.bundle)
    assert other.markers == ["PASSED"]


def test_a_damaged_bundle_leaves_no_old_marker(site, serve):
    site.entries(GOOD)
    assert site.smoke("--url", serve().url) == 0
    (site.bundle / "bundle.lock").write_text("{")
    assert site.smoke() == 1 and site.markers == ["FAILED"]
    (site.results / "FAILED").rename(site.results / "PASSED")
    (site.bundle / ".ttbundle/plan.json").unlink()
    assert site.smoke() == 2 and site.markers == ["FAILED"]


def test_a_users_own_files_are_never_replaced(site, tmp_path):
    (tmp_path / "SUMMARY.md").write_text("mine")
    with pytest.raises(BadUsage, match="is not from a smoke run"):
        site.smoke("-o", tmp_path)
    assert (tmp_path / "SUMMARY.md").read_text() == "mine"


def test_two_runs_cannot_share_a_folder(site):
    with emptied(site.results), pytest.raises(Failure, match="another smoke run"):
        site.smoke()


def get(port, path, method="GET", **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_the_page_shows_the_phase_the_log_and_the_results_while_it_runs(site):
    port = free_port()
    fetch = f"""
import http.client
connection = http.client.HTTPConnection("127.0.0.1", {port})
connection.request("GET", "/run.json")
print(connection.getresponse().read().decode())"""
    site.entries(GOOD, {"name": "look", "command": [sys.executable, "-Sc", fetch]})
    assert site.smoke("--watch-port", port) == 0
    seen = json.loads(site.found["look"]["output"])
    assert (seen["state"], seen["phase"]) == ("running", "running the test look")
    assert [result["name"] for result in seen["results"]] == ["good"]
    assert "engine is up" in seen["log"]
    with pytest.raises(ConnectionRefusedError):
        get(port, "/")


def test_the_page_is_read_only_and_serves_no_file_and_no_other_origin(tmp_path):
    port = free_port()
    (tmp_path / "SUMMARY.md").write_text("text")
    with watch_page("127.0.0.1", port, False, {}, Journal(tmp_path, "tiny", "pr", [])):
        assert get(port, "/")[1].startswith("<!doctype html>")
        for path in ("/SUMMARY.md", "/watch.py", "/../bundle.toml", f"/{tmp_path}/SUMMARY.md"):
            assert get(port, path)[0] == 404
        assert get(port, "/", "POST")[0] == 501
        assert get(port, "/run.json", Origin="http://other.example")[0] == 403
        assert get(port, "/run.json", Host="rebound.example")[0] == 403


def test_with_a_key_the_page_needs_it_as_a_token_or_a_password(tmp_path):
    port, journal = free_port(), Journal(tmp_path, "tiny", "pr", [KEY])
    journal.log = tmp_path / "log"
    journal.log.write_text(f"started with {KEY}\n")
    with watch_page("127.0.0.1", port, False, {"VLLM_API_KEY": KEY}, journal):
        for path in ("/", "/run.json"):
            for wrong in ("", "Bearer no", "Basic !", "Basic bWU6bm8="):
                assert get(port, path, Authorization=wrong)[0] == 401
        assert get(port, "/", Authorization=f"Bearer {KEY}")[0] == 200
        journal.finish("")
        login = f"Basic {base64.b64encode(f'me:{KEY}'.encode()).decode()}"
        assert json.loads(get(port, "/run.json", Authorization=login)[1])["log"] == ["started with ********"]


def test_the_page_faces_no_network_without_a_key_and_takes_no_busy_port(site, serve):
    assert site.smoke("--watch-port", 0, "--watch-host", "0.0.0.0") == 2
    assert "Set VLLM_API_KEY" in site.run["error"]
    assert site.smoke("--watch-port", serve().url.rpartition(":")[2]) == 1
    assert site.run["error"].endswith("is in use\nChoose another with --watch-port.")
    assert site.servers == []
