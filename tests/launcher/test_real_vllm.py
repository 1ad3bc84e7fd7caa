"""The CPU target on real vLLM."""

import http.client
import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import openai
import pytest
from support.plans import prepare_launch
from support.stand_in import eventually

from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.supervise.status import folder_of, is_alive

# The client deprecates plain completions, whose short prompts keep these tests quick.
pytestmark = [pytest.mark.stack, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

KEY = "test-key-0123"
QUESTION = {"model": "smollm2", "messages": [{"role": "user", "content": "What is the capital of France?"}]}
CLIENT = f"""
import json, openai
create = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="none").chat.completions.create
ask = dict({QUESTION!r}, temperature=0, max_tokens=16)
streamed = "".join(chunk.choices[0].delta.content or "" for chunk in create(**ask, stream=True))
print(json.dumps([create(**ask).choices[0].message.content, streamed]))
"""
LOOPBACK_UP = """
import fcntl, socket, struct
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
"""


def family(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    return [
        pid,
        *(each for task in tasks for child in task.read_text().split() for each in family(int(child))),
    ]


def test_a_moved_folder_answers_paris_with_no_network_and_an_empty_home(cpu_bundle, make_host, tmp_path):
    isolated = ["unshare", "-rn"]
    if subprocess.run([*isolated, sys.executable, "-c", LOOPBACK_UP], capture_output=True).returncode:
        pytest.skip("this host does not let users make a network namespace")
    home, moved = tmp_path / "home", tmp_path / "a new place"
    home.mkdir()
    script = """
        "$1" -c "$2" && "$3/run.sh" --detach >&2 || exit
        "$1" -c "$4"
        "$3/run.sh" --stop >&2
    """
    runtime = make_host(moved, tmp_path).env["TTBUNDLE_RUNTIME_DIR"]
    cpu_bundle.rename(moved)
    try:
        done = subprocess.run(
            [*isolated, "sh", "-c", script, "sh", sys.executable, LOOPBACK_UP, moved, CLIENT],
            env={"HOME": str(home), "PATH": os.defpath, "TTBUNDLE_RUNTIME_DIR": runtime},
            cwd=home,
            capture_output=True,
            text=True,
        )
    finally:
        moved.rename(cpu_bundle)
    assert done.returncode == 0, done.stderr
    plain, streamed = json.loads(done.stdout)
    assert "Paris" in plain
    assert "Paris" in streamed
    assert list(home.iterdir()) == []


@pytest.fixture(scope="class")
def server(cpu_bundle, make_host, tmp_path_factory):
    host = make_host(cpu_bundle, tmp_path_factory.mktemp("keyed"))
    no_compiler = ("--env", "CXX=/no/such/compiler")
    started = host.run("--detach", "--port", host.port, "--dtype", "float32", *no_compiler, VLLM_API_KEY=KEY)
    assert started.returncode == 0, started.stderr
    yield host
    host.clear_up()


class TestWithAKey:
    """One boot. The last test stops it."""

    def status_of(self, server, method, path, body=None, **headers):
        with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
            connection.request(method, path, body, headers)
            return connection.getresponse().status

    def test_only_the_health_check_answers_without_it(self, server):
        routes = re.findall(r"Route: (\S+), Methods: (.*)", server.run("--logs").stdout)
        assert {"/invocations", "/metrics", "/docs", "/v1/chat/completions"} <= {path for path, _ in routes}
        statuses = {
            (method, path): self.status_of(server, method, path)
            for path, methods in routes
            for method in methods.split(", ")
        }
        assert {route: status for route, status in statuses.items() if status != 401} == {
            ("GET", "/health"): 200
        }

    def test_a_page_from_another_origin_is_refused(self, server):
        headers = {"Authorization": f"Bearer {KEY}"}
        assert self.status_of(server, "GET", "/v1/models", **headers) == 200
        assert self.status_of(server, "GET", "/v1/models", **headers, Origin="http://page.test") == 403

    def test_the_model_list_says_which_weights_are_served(self, server):
        client = openai.OpenAI(base_url=f"{server.status().url}/v1", api_key=KEY)
        launch, _ = prepare_launch(open_bundle(server.bundle, server.env), server.env)
        headers = client.models.with_raw_response.list().headers
        assert headers["x-ttbundle-weights"] == launch.weights.weights_id

    def test_200_requests_at_a_concurrency_of_16_all_succeed(self, server):
        client = openai.OpenAI(base_url=f"{server.status().url}/v1", api_key=KEY, max_retries=0)

        def ask(number):
            request = {
                "model": "smollm2",
                "prompt": "The capital of France is",
                "temperature": 0,
                "max_tokens": 2,
            }
            if number % 2:
                return client.completions.create(**request).choices[0].text
            return "".join(
                chunk.choices[0].text for chunk in client.completions.create(**request, stream=True)
            )

        with ThreadPoolExecutor(16) as pool:
            assert sum("Paris" in answer for answer in pool.map(ask, range(200))) == 200

    def test_logprobs_and_sampling_need_no_compiler(self, server):
        client = openai.OpenAI(base_url=f"{server.status().url}/v1", api_key=KEY, max_retries=0)
        answer = client.completions.create(
            model="smollm2", prompt="Hello", max_tokens=1, logprobs=2, top_p=0.9
        )
        assert len(answer.choices[0].logprobs.top_logprobs[0]) >= 2

    def test_a_plain_start_gives_the_same_greedy_and_seeded_answers(self, server, make_host, tmp_path):
        def answers(host):
            client = openai.OpenAI(base_url=f"{host.status().url}/v1", api_key=KEY, max_retries=0)
            ask = {"model": "smollm2", "prompt": "Once upon a time", "max_tokens": 16, "logprobs": 1}
            settings = ({"temperature": 0}, {"temperature": 1, "seed": 1}, {"top_p": 0.9, "seed": 2})
            return [client.completions.create(**ask, **each).choices[0].logprobs for each in settings]

        plain = make_host(server.bundle, tmp_path)
        try:
            started = plain.run(
                "--detach", "--port", plain.port, "--dtype", "float32", "--plain", VLLM_API_KEY=KEY
            )
            assert started.returncode == 0, started.stderr
            assert self.status_of(plain, "POST", "/invocations") == 401
            greedy, seeded, _ = found = answers(plain)
        finally:
            plain.clear_up()
        assert greedy.tokens != seeded.tokens
        assert answers(server) == found

    def test_vllm_was_imported_once_and_the_key_was_not_logged(self, server):
        log = server.run("--logs").stdout
        assert "import vLLM again" not in log
        assert KEY not in log

    def test_stop_lets_the_engine_close_even_under_a_long_request_and_leaves_nothing(self, server):
        client = openai.OpenAI(base_url=f"{server.status().url}/v1", api_key=KEY)
        endless = {"max_tokens": 8000, "stream": True, "extra_body": {"ignore_eos": True}}
        reply = client.completions.create(model="smollm2", prompt="Hello", **endless)
        next(reply)
        _, *pids = family(server.status().pid)
        assert server.run("--stop").returncode == 0
        assert (server.status().state, server.status().exit_code) == ("stopped", 0)
        assert "force killing" not in server.run("--logs").stdout
        assert [pid for pid in pids if Path(f"/proc/{pid}").exists()] == []
        assert list(server.private.iterdir()) == []
        assert [path for pid in pids for path in Path("/dev/shm").glob(f"*_{pid}_*")] == []


def test_vllms_own_parser_refuses_a_flag_that_the_launcher_missed(cpu_bundle, make_host, tmp_path):
    host = make_host(cpu_bundle, tmp_path)
    shell = host.run("--print", "--port", host.port).stdout.replace("--enforce-eager", "-asc 4")
    done = subprocess.run(["sh", "-c", shell], capture_output=True, text=True, timeout=300)
    assert (done.returncode, "does not take --api-server-count" in done.stderr) == (2, True)


def test_killing_the_engine_fails_the_server_with_the_cause(cpu_bundle, make_host, tmp_path):
    host = make_host(cpu_bundle, tmp_path)
    process = host.spawn()
    try:
        eventually(lambda: process.poll() is not None or "is ready at" in host.output, 300)
        engine = int(re.search(r"\(EngineCore\w* pid=(\d+)\)", host.output)[1])
        assert engine in family(process.pid)
        os.kill(engine, signal.SIGKILL)
        assert "engine died" in host.reach("failed").detail
        assert process.wait() == 1
        assert not is_alive(folder_of(host.state, host.port))
    finally:
        host.clear_up()
