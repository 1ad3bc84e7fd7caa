import json
import os
import pty
import subprocess
from contextlib import suppress

import pytest
from support.bundles import clean_env, succeeds, ttbundle
from support.terminal import on_terminal, screen


def test_it_starts_one_server_that_stays_and_sends_it_the_key(scene, name, elsewhere):
    scene.cpu_bundle(name)
    scene.started.add(name)
    first = succeeds(elsewhere("chat", name, "hello", "--system", "be brief", VLLM_API_KEY="key"))
    assert first.stdout == "<be brief><hello>\n"
    assert f"ttbundle stop {name}" in first.stderr
    again = succeeds(scene.run("sh", "-c", f"printf 'a\\nb\\n' | ttbundle chat {name}", VLLM_API_KEY="key"))
    assert (again.stdout, again.stderr) == ("<a\nb>\n", "")
    for key in ("", "wrong"):
        refused = elsewhere("chat", name, "hello", VLLM_API_KEY=key)
        assert (refused.returncode, "Set VLLM_API_KEY" in refused.stderr) == (1, True)
    cut = elsewhere("chat", name, "die", VLLM_API_KEY="key")
    assert (cut.returncode, "not complete" in cut.stderr) == (1, True)


def test_a_conversation_keeps_its_turns_until_cleared_and_cannot_steer_the_terminal(scene):
    scene.cpu_bundle("m")
    scene.serve("m")
    ours, theirs = pty.openpty()
    command = ["ttbundle", "chat", "m", "--system", "\x1b]0;title\x07"]
    with subprocess.Popen(command, env=scene.env, cwd=scene.folder, stdin=theirs, stdout=theirs) as chat:
        os.close(theirs)
        shown = b""
        for number, typed in enumerate([b"a\n", b"b\n", b"/clear\n", b"c\n", b"\x04"]):
            while shown.count(b">>> ") <= number:
                shown += os.read(ours, 4096)
            os.write(ours, typed)
        with suppress(OSError):
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    assert chat.returncode == 0
    answers = [line.rpartition("\r")[2] for line in shown.decode().split("\r\n") if "title" in line]
    system = "<]0;title>"
    assert answers == [f"{system}<a>", f"{system}<a><{system}<a>><b>", f"{system}<c>"]


def test_a_terminal_gets_lines_that_end_between_words_and_a_pipe_gets_the_text_as_it_is(scene):
    scene.cpu_bundle("m")
    scene.serve("m")
    text = "Notre-Dame " * 9 + "\n    indented\n" + "巴黎" * 25
    shown = screen(on_terminal("ttbundle", "chat", "m", text, env=scene.env, cwd=scene.folder))
    words = ["<" + " ".join(["Notre-Dame"] * 7), "Notre-Dame Notre-Dame "]
    assert shown == [*words, "    indented", "巴黎" * 20, "巴黎" * 5 + ">"]
    assert scene.must("chat", "m", text).stdout == f"<{text}>\n"


@pytest.mark.stack
def test_chat_and_bench_work_on_real_vllm_behind_a_key(cpu_bundle, tmp_path):
    env = clean_env(VLLM_API_KEY="key", TTBUNDLE_STATE_DIR=tmp_path)
    try:
        answer = succeeds(ttbundle("chat", cpu_bundle, "Count to fifty.", "--max-tokens", "4", env=env))
        assert answer.stdout.strip()
        assert "cut off" in answer.stderr
        load = ["--users", "2", "--requests", "2", "--output-tokens", "4"]
        measured = ttbundle("bench", cpu_bundle, *load, "--input-tokens", "16", "--json", env=env)
        [result] = json.loads(succeeds(measured).stdout)
        assert (result["users"], result["requests"], result["target"]) == (2, 2, None)
        assert 0 < result["first_token_ms"]["p50"] < result["latency_ms"]["p50"]
        assert result["tokens_per_second"] == pytest.approx(4 * result["requests_per_second"])
        assert (
            "do not fit" in ttbundle("bench", cpu_bundle, *load, "--input-tokens", "999999", env=env).stderr
        )
    finally:
        ttbundle("stop", cpu_bundle, env=env)
