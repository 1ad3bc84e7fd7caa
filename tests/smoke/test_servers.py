"""Which server is tested, and what becomes of it."""

import json
import os
import signal

import pytest
from support.bundles import free_port, succeeds
from support.stand_in import eventually, run_sh

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.files import write_atomic
from ttbundle.runtime.bundle import LOCK, PLAN, STAMP, open_bundle
from ttbundle.runtime.supervise.status import folder_of, is_alive
from ttbundle.runtime.weights import locate
from ttbundle.smoke.servers import base_url

GOOD = {"name": "good", "prompt": "hello", "expect": "hello"}


def test_a_server_that_smoke_started_is_stopped_and_leaves_nothing(site, runtime):
    site.entries(GOOD)
    run = json.loads(succeeds(site.ttbundle("smoke", "--json", "--", "--profile", "small")).stdout)
    (status,) = site.servers
    assert run == site.run and run["server"]["profile"] == "small"
    assert run["figures"]["seconds_to_ready"] == status.seconds_to_ready
    assert status.state == "stopped" and not is_alive(folder_of(site.bundle, status.port))
    assert not list(runtime.glob("*/*"))


def test_a_running_server_is_used_and_left_running_unless_the_bundle_has_changed(site):
    site.entries(GOOD)
    write_atomic(site.bundle / "vllm_models/a/model.py", b"")
    succeeds(run_sh(site.bundle, "--detach", "--no-wait", "--port", 0, **site.env))
    assert site.smoke() == 0
    assert [status.state for status in site.servers] == ["ready"]
    assert site.run["server"]["url"] == site.servers[0].url

    for path in (site.bundle / name for name in (LOCK, PLAN, "vllm_models/a/model.py")):
        before = path.read_bytes()
        write_atomic(path, before + b"\n")
        assert site.smoke() == 1 and "has changed since" in site.run["error"]
        assert site.smoke("--url", site.servers[0].url) == 0
        write_atomic(path, before)

    site.entries(GOOD | {"name": "new"})
    succeeds(site.ttbundle("restart"))
    assert site.smoke() == 0
    succeeds(site.ttbundle("rollback"))
    assert site.smoke() == 1 and "rolled back" in site.run["error"]
    succeeds(site.ttbundle("stop"))
    assert site.smoke("--port", site.servers[0].port) == 1 and "rolled back" in site.run["error"]
    assert site.smoke() == 0


def test_a_server_whose_record_names_no_version_is_judged_by_the_times_of_the_files(site):
    site.entries(GOOD)
    succeeds(run_sh(site.bundle, "--detach", "--port", 0, **site.env))
    record = site.servers[0].folder / "status.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": ""}))
    assert site.smoke() == 0
    stamp = site.bundle / "venv" / STAMP
    installed = stamp.read_text()
    stamp.write_text(json.dumps(json.loads(installed) | {"lock": "an older one"}))
    assert site.smoke() == 1 and "has changed since" in site.run["error"]
    stamp.write_text(installed)
    site.entries(GOOD | {"name": "new"})
    assert site.smoke() == 1 and "has changed since" in site.run["error"]


def test_a_server_that_was_replaced_during_the_tests_fails_the_run(site):
    port = free_port()
    again = '"$0" --stop --force && "$0" --detach --port "$1"'
    site.entries({"name": "swap", "command": ["sh", "-c", again, str(site.bundle / "run.sh"), str(port)]})
    assert site.smoke("--port", port) == 1
    assert set(site.states.values()) == {"passed"} and "ended during the tests" in site.run["error"]
    assert [status.state for status in site.servers] == ["ready"], "that one is not smoke's to stop"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_during_the_boot_stops_the_server(site, number):
    site.entries(GOOD)  # The built-in ones would have it import jsonschema, which takes seconds here.
    process = site.spawn("--", "--env", "STAND_IN=slow")
    (status,) = eventually(lambda: site.servers)
    os.killpg(process.pid, number)
    if number == signal.SIGKILL:
        process.wait()
        eventually(lambda: not is_alive(folder_of(site.bundle, status.port)))
        assert site.markers == []
    else:
        assert process.wait(30) == 128 + number
        assert site.markers == ["FAILED"] and number.name in site.run["error"]
    assert [status.state for status in site.servers] == ["stopped"]


def test_sigterm_during_a_command_ends_it_and_keeps_the_results_so_far(site, serve, tmp_path):
    note = tmp_path / "pid"
    site.entries(GOOD, {"name": "long", "command": ["sh", "-c", 'echo $$ >"$0"; exec sleep 600', str(note)]})
    process = site.spawn("--url", serve().url)
    pid = int(eventually(lambda: note.exists() and note.read_text()))
    process.terminate()
    assert process.wait(30) == 143
    assert site.states == {"good": "passed"} and site.markers == ["FAILED"]
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_failed_boot_is_reported_with_its_cause_and_log(site):
    assert site.smoke("--", "--env", "STAND_IN_ERROR=ValueError: no such layer") == 7
    assert "no such layer" in site.run["error"]
    assert "no such layer" in (site.results / "SUMMARY.md").read_text().partition("server's log")[2]
    assert 'errors="1"' in (site.results / "junit.xml").read_text()


@pytest.mark.parametrize(
    "args", [("--", "--print"), ("--", "--profile", "none"), ("--model", "x"), ("--url", "x", "--port", "1")]
)
def test_bad_usage_starts_nothing(site, args):
    assert site.smoke(*args) == 2
    assert site.servers == []


def test_a_url_that_serves_another_model_is_refused_unless_it_is_named(site, serve):
    site.entries(GOOD)
    server = serve(name="llama")
    assert site.smoke("--url", server.url) == 1
    assert "serves llama, and not tiny" in site.run["error"] and not site.found
    assert site.smoke("--url", server.url, "--model", "llama") == 0
    assert "only the id llama was checked" in site.run["notes"][0]


def test_a_url_is_judged_by_its_weights_when_it_tells_them(site, serve):
    site.entries(GOOD)
    bundle = open_bundle(site.bundle, {})
    ours = locate(bundle, bundle.plan.profile("default"), {}).weights_id
    assert site.smoke("--url", serve(name="alias", headers={"x-ttbundle-weights": ours}).url) == 0
    assert site.smoke("--url", serve(headers={"x-ttbundle-weights": "0" * 64}).url, "--model", "tiny") == 1
    assert "serves other weights" in site.run["error"]


def test_a_url_that_is_closed_or_locked_says_so(site, serve):
    assert site.smoke("--url", f"127.0.0.1:{free_port()}") == 1
    assert "did not answer" in site.run["error"]
    assert site.smoke("--url", serve(key="secret").url) == 1
    assert "Set VLLM_API_KEY" in site.run["error"]


def test_a_redirect_does_not_carry_the_key_elsewhere(site, serve):
    elsewhere = serve()
    assert site.smoke("--url", serve(redirect=elsewhere.url).url, VLLM_API_KEY="secret") == 1
    assert elsewhere.seen == []


@pytest.mark.parametrize("tail", ["", "/", "/v1", "/v1/", "/v1/chat/completions", " "])
def test_an_address_is_read_as_people_paste_it(tail):
    assert base_url("--url", f"localhost:8000{tail}") == "http://localhost:8000"
    assert base_url("--url", f"https://[::1]/team{tail}") == "https://[::1]/team"


@pytest.mark.parametrize(
    "text", ["", "ftp://a", "http://a:x", "http://[", "http://me:secret@a", "a/?k=secret", "a\x01b", "a..b"]
)
def test_a_bad_address_is_refused_and_not_repeated(text):
    with pytest.raises(BadUsage) as refused:
        base_url("--url", text)
    assert "secret" not in str(refused.value)
