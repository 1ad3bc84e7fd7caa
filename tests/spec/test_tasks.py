"""A model's task: in its draft, in its packages, at the first request and in the printed one."""

import json
import subprocess
from email import message_from_bytes
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from support.hub import tiny_model

from ttbundle.recipe.locking import request_of
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.http import request
from ttbundle.runtime.engine.readiness import find_task
from ttbundle.runtime.engine.tasks import SPEECH, TASKS, TRANSCRIPTION
from ttbundle.spec.draft import Choice, init_spec
from ttbundle.spec.load import load_spec
from ttbundle.spec.task import with_needed_task

TEMPLATE = {"tokenizer_config.json": '{"chat_template": "{{ messages }}"}'}
WHISPER = "WhisperForConditionalGeneration"


def model(folder, architecture, files=(), **config):
    folder.mkdir()
    config |= {"architectures": [architecture], "max_position_embeddings": 514}
    plain = {name: data for name, data in tiny_model().items() if b"template" not in name.encode() + data}
    for name, content in (plain | {"config.json": json.dumps(config), **dict(files)}).items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(folder)


@pytest.mark.parametrize(
    ("architecture", "files", "config", "task"),
    [
        ("LlamaForCausalLM", TEMPLATE, {}, "chat"),
        ("MistralForCausalLM", {"tekken.json": "{}"}, {}, "chat"),
        ("ChatGLMModel", {"chat_template.jinja": "{{ x }}"}, {}, "chat"),
        ("GPT2LMHeadModel", {}, {}, "completion"),
        ("BertModel", {}, {}, "embedding"),
        ("Qwen3ForCausalLM", TEMPLATE | {"modules.json": "[]"}, {}, "embedding"),
        ("BertForSequenceClassification", {"modules.json": "[]"}, {"id2label": {"0": "a"}}, "reranking"),
        ("BertForSequenceClassification", {}, {"id2label": {"0": "no", "1": "yes"}}, "pooling"),
        (WHISPER, {}, {}, "transcription"),
    ],
)
def test_a_draft_names_the_task_and_limits_only_a_model_that_generates(
    tmp_path, architecture, files, config, task
):
    folder = model(tmp_path / "m", architecture, files, **config)
    spec = load_spec(str(init_spec(folder, tmp_path / "a.toml", None, Choice("cpu"), {}))).spec
    assert (spec.task, spec.serve.max_model_len) == (task, 514 if TASKS[task].generates else None)
    assert ("soundfile" in request_of(spec).requirements) == (task == "transcription")


def test_a_spec_that_names_no_task_gets_the_packages_for_speech_and_keeps_its_own_pin(tmp_path):
    model(tmp_path / "m", WHISPER)
    (tmp_path / "a.toml").write_text('name = "a"\nweights.path = "m"\npackages.requirements = ["AV==15.0"]')
    loaded = with_needed_task(load_spec(str(tmp_path / "a.toml")), tmp_path / "a", ask_hub=False)
    assert request_of(loaded.spec).requirements == ("AV==15.0", "soundfile")


@pytest.mark.parametrize(
    ("repo", "task"),
    [("me/whisper-tiny-cy", "transcription"), ("me/qwen3-asr", "transcription"), ("me/basra-7b", None)],
)
def test_with_no_network_the_name_of_a_repo_tells_a_speech_model(tmp_path, repo, task):
    (tmp_path / "a.toml").write_text(f'name = "a"\nweights.repo = "{repo}"\nweights.revision = "{"a" * 40}"')
    loaded = with_needed_task(load_spec(str(tmp_path / "a.toml")), tmp_path / "a", ask_hub=False)
    assert loaded.spec.task == task


def answering(statuses):
    return lambda route, fields: (statuses.get(route, 404), b"why")


@pytest.mark.parametrize(
    ("statuses", "expected", "found"),
    [
        ({"/v1/completions": 200, "/tokenize": 200}, None, "chat"),
        ({"/v1/completions": 200, "/tokenize": 200}, "completion", "completion"),
        ({"/v1/completions": 200, "/tokenize": 400}, "chat", "completion"),
        ({"/v1/embeddings": 200, "/rerank": 200, "/pooling": 200}, "chat", "embedding"),
        ({"/v1/embeddings": 200, "/rerank": 200, "/pooling": 200}, "reranking", "reranking"),
        ({"/rerank": 200, "/pooling": 200}, None, "reranking"),
        ({"/rerank": 400, "/pooling": 200}, None, "pooling"),
        ({"/v1/audio/transcriptions": 200}, None, "transcription"),
    ],
)
def test_the_servers_routes_decide_its_task(statuses, expected, found):
    assert find_task(answering(statuses), expected).name == found


def test_a_speech_model_without_its_packages_is_told_what_to_put_in_its_spec():
    with pytest.raises(Failure, match=r'(?s)with 500: why.*task = "transcription"'):
        find_task(answering({TRANSCRIPTION.route: 500}), None)


def test_the_printed_request_and_our_own_send_the_same_whatever_the_names(tmp_path):
    sent = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            kind, body = self.headers["content-type"], self.rfile.read(int(self.headers["content-length"]))
            parts = message_from_bytes(f"Content-Type: {kind}\r\n\r\n".encode() + body).get_payload()
            fields = json.loads(body) if "json" in kind else [each.get_payload(decode=True) for each in parts]
            sent.append((self.path, self.headers["authorization"], fields))
            self.send_response(200)
            self.end_headers()

    name, speech = '@it\'s $(id); "é"', tmp_path / "a, b;'$c\".wav"
    speech.write_bytes(SPEECH.read_bytes())
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url, env = f"http://127.0.0.1:{server.server_port}", {"VLLM_API_KEY": "k", "PATH": "/usr/bin:/bin"}
        for task in (*TASKS.values(), TRANSCRIPTION._replace(example={"file": speech})):
            subprocess.run(["sh", "-c", task.curl(url, name, needs_key=True)], env=env, check=True)
            with request(url + task.route, {"model": name, **task.example}, key="k"):
                assert sent[-2] == sent[-1]
        server.shutdown()
    assert sent[-1] == (TRANSCRIPTION.route, "Bearer k", [name.encode(), SPEECH.read_bytes()])
