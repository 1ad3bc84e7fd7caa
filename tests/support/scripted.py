"""A small server with the parts of vLLM's API that `smoke` uses.

Its chat answer is the prompt itself, but for the few prompts in `_chat`. Its next token is a hash of its
seed and all the tokens before, so that one different token changes all that follow, as in a real model.
"""

import json
import time
import zlib
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread


@dataclass
class Script:
    name: str = "tiny"
    seed: int = 0
    drift: int = 0
    """If set, about one next token in so many differs."""
    key: str = ""
    headers: dict = field(default_factory=dict)
    chat_template: bool = True
    only: dict = field(default_factory=dict)
    """If set, its only routes for POST, each with its one answer."""
    redirect: str = ""
    url: str = ""
    seen: list = field(default_factory=list)
    """The Authorization header of each request."""

    def tokens(self, prompt, count):
        prompt = list(prompt.encode()) if isinstance(prompt, str) else prompt
        text = list(prompt)
        for _ in range(count):
            roll = zlib.crc32(repr((self.seed, text)).encode())
            text.append(roll % 50021 + bool(self.drift and roll // 50021 % self.drift == 0))
        return {"prompt_token_ids": prompt, "token_ids": text[len(prompt) :], "text": "Paris"}


def handler(script):
    class Handler(BaseHTTPRequestHandler):
        def handle(self):
            with suppress(ConnectionError):
                super().handle()

        def do_GET(self):
            if self.allowed():
                self.answer(200, {"data": [{"id": script.name, "max_model_len": 4096}]})

        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if not self.allowed():
                return
            if script.only:
                self.answer(200 if self.path in script.only else 404, script.only.get(self.path))
                return
            request = json.loads(body)
            if "messages" in request:
                self._chat(request, request["messages"][0]["content"])
            elif request.get("stream"):
                self.answer(200)
                for count in (4, 8, 12):
                    self.wfile.write(b'data: {"usage": {"completion_tokens": %d}}\n\n' % count)
                    time.sleep(0.002)
                self.wfile.write(b"data: [DONE]\n\n")
            else:
                prompts = request["prompt"] if isinstance(request["prompt"], list) else [request["prompt"]]
                count = min(request["max_tokens"], 32)
                choices = [{"index": i, **script.tokens(each, count)} for i, each in enumerate(prompts)]
                self.answer(200, {"choices": choices[::-1]})

        def _chat(self, request, prompt):
            if not script.chat_template:
                return self.answer(400, {"error": {"message": "you must provide a chat template"}})
            if prompt == "crash":
                return self.answer(500, {"error": f"it broke, with {self.headers['authorization']}"})
            if prompt == "garble":
                return self.answer(200, {"choices": []})
            while prompt == "trickle":
                self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                time.sleep(0.02)
            message = {"content": "Paris" if "France" in prompt else prompt}
            if "tools" in request and prompt != "no call":
                function = {"name": request["tools"][0]["function"]["name"], "arguments": prompt}
                message = {"content": None, "tool_calls": [{"function": function}]}
            return self.answer(200, {"choices": [{"message": message}]})

        def allowed(self):
            script.seen.append(self.headers["authorization"])
            if script.redirect:
                self.answer(307, Location=script.redirect + self.path)
            elif script.key and script.seen[-1] != f"Bearer {script.key}":
                self.answer(401)
            else:
                return True
            return False

        def answer(self, status, value=None, **headers):
            self.send_response(status)
            for name, text in (script.headers | headers).items():
                self.send_header(name, text)
            self.end_headers()
            self.wfile.write(json.dumps(value).encode() if value else b"")

        def log_message(self, *_):
            pass

    return Handler


@contextmanager
def scripted(**settings):
    script = Script(**settings)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler(script)) as server:
        script.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield script
        finally:
            server.shutdown()
