"""A Hugging Face Hub on loopback that the real client can read from and upload to, and tiny models for it."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_token_of_the_local_hub"
PAGE = 50


def safetensors(names, fill=1, length=64):
    header = {
        name: {"dtype": "U8", "shape": [length], "data_offsets": [n * length, (n + 1) * length]}
        for n, name in enumerate(names)
    }
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes([fill]) * (length * len(names))


def tiny_model(fill=1, *, mtp=False, length=64):
    """A two-shard model's files. Models with another `fill` differ in their shards alone."""
    tensors = {
        "model-00001-of-00002.safetensors": ["embed.weight"],
        "model-00002-of-00002.safetensors": ["head.weight", *(["mtp.fc.weight"] if mtp else [])],
    }
    index = {"weight_map": {name: shard for shard, names in tensors.items() for name in names}}
    return {
        "config.json": b'{"architectures": ["LlamaForCausalLM"], "model_type": "llama"}',
        "generation_config.json": b'{"eos_token_id": 2}',
        "tokenizer.json": b'{"model": {}}',
        "tokenizer_config.json": b'{"chat_template": "{{ messages }}"}',
        "model.safetensors.index.json": json.dumps(index).encode(),
        **{shard: safetensors(names, fill, length) for shard, names in tensors.items()},
    }


def _is_lfs(path):
    return path.endswith((".safetensors", ".whl", ".bin"))


def _oid(path, data):
    if _is_lfs(path):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    commits: dict = field(default_factory=dict)
    refs: dict = field(default_factory=dict)

    def resolve(self, revision):
        matches = [commit for commit in self.commits if len(revision) >= 7 and commit.startswith(revision)]
        return self.refs.get(revision) or next(iter(matches), None)


class LocalHub(ThreadingHTTPServer):
    """`with LocalHub() as hub:` then `hub.add(repo, files)`, and run the product under `hub.env(folder)`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.lfs = {}
        self.downloads = []
        """(path, first byte) of each file request."""
        self.uploads = []
        """The paths in each commit that a client made."""
        self.requests = []
        self.faults = {}
        """path -> what goes wrong with its next downloads, in turn: "cut", "stall", "corrupt", "no-range".
        Under "commit": "cut" drops the next commit unanswered, and "race" lets another one in first."""
        self.stalled = threading.Event()
        self.release = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.release.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Tests kill clients on purpose."""

    def env(self, hf_home, *, login=False):
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(hf_home),
            "HF_HUB_CACHE": f"{hf_home}/hub",
            "HF_TOKEN": TOKEN if login else "",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def add(self, name, files, *, branch="main", commit=None, **access):
        """Commit exactly these files, and return the commit. `private=True` and `gated=True` need TOKEN."""
        repo = self.repos.setdefault(name, Repo(**access))
        commit = commit or hashlib.sha1(f"{name} {len(repo.commits)}".encode()).hexdigest()
        repo.commits[commit], repo.refs[branch] = dict(files), commit
        return commit

    def files(self, name, revision="main"):
        return dict(self.repos[name].commits[self.repos[name].resolve(revision)])

    def next_fault(self, key):
        return self.faults[key].pop(0) if self.faults.get(key) else None


class _Refused(Exception):
    pass


class _Handler(BaseHTTPRequestHandler):
    REPO = "([^/]+/[^/]+)"
    ROUTES = (
        ("GET", f"/api/models/{REPO}(?:/revision/([^/]+))?", "info"),
        ("GET", f"/api/models/{REPO}/tree/([^/]+)/?(.*)", "tree"),
        ("GET|HEAD", f"/{REPO}/resolve/([^/]+)/(.+)", "file"),
        ("POST", "/api/repos/create", "create"),
        ("POST", "/api/validate-yaml", "validate"),
        ("POST", f"/api/models/{REPO}/preupload/([^/]+)", "preupload"),
        ("POST", f"/{REPO}.git/info/lfs/objects/batch", "batch"),
        ("PUT", "/lfs/(.+)", "store"),
        ("PUT", f"/api/models/{REPO}/settings", "settings"),
        ("POST", f"/api/models/{REPO}/commit/([^/]+)", "commit"),
    )

    def log_message(self, *_):
        pass

    def route(self):
        self.server.requests.append(f"{self.command} {self.path}")
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.logged_in = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        try:
            for methods, pattern, action in self.ROUTES:
                if self.command in methods and (match := re.fullmatch(pattern, urlsplit(self.path).path)):
                    if self.command == "POST" and not self.logged_in:
                        raise _Refused(401, "Unauthorized")
                    return getattr(self, action)(*(unquote(group or "") for group in match.groups()))
            raise _Refused(404, "NoSuchRoute")
        except _Refused as refusal:
            status, code = refusal.args
            return self.answer({"error": code}, status, {"X-Error-Code": code})

    do_GET = do_HEAD = do_POST = do_PUT = route

    def start(self, status, length, headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def answer(self, value, status=200, headers=None):
        data = json.dumps(value).encode()
        self.start(status, len(data), {"Content-Type": "application/json", **(headers or {})})
        if self.command != "HEAD":
            self.wfile.write(data)

    def find(self, name, revision):
        repo = self.server.repos.get(name)
        if repo is None or (repo.private and not self.logged_in):
            raise _Refused(404 if self.logged_in else 401, "RepoNotFound")
        commit = repo.resolve(revision or "main")
        if commit is None:
            raise _Refused(404, "RevisionNotFound")
        return repo, commit, repo.commits[commit]

    def info(self, name, revision):
        repo, commit, files = self.find(name, revision)
        siblings = [{"rfilename": path} for path in files]
        self.answer({"id": name, "sha": commit, "private": repo.private, "siblings": siblings})

    def tree(self, name, revision, folder):
        _, _, files = self.find(name, revision)
        rows = []
        for path, data in files.items():
            if path.startswith(f"{folder}/" if folder else ""):
                row = {"type": "file", "path": path, "size": len(data), "oid": _oid("", data)}
                lfs = {"oid": _oid(path, data), "size": len(data), "pointerSize": 134}
                rows.append(row | {"lfs": lfs} if _is_lfs(path) else row)
        if folder and not rows:
            raise _Refused(404, "EntryNotFound")
        url = urlsplit(self.path)
        start = int(parse_qs(url.query).get("cursor", ["0"])[0])
        more = f'<{self.server.url}{url.path}?recursive=true&cursor={start + PAGE}>; rel="next"'
        self.answer(rows[start : start + PAGE], headers={"Link": more} if rows[start + PAGE :] else {})

    def file(self, name, revision, path):
        repo, commit, files = self.find(name, revision)
        if repo.gated and not self.logged_in:
            raise _Refused(401, "GatedRepo")
        if path not in files:
            raise _Refused(404, "EntryNotFound")
        data = files[path]
        headers = {"ETag": f'"{_oid(path, data)}"', "X-Repo-Commit": commit}
        if self.command == "HEAD":
            self.start(200, len(data), headers)
            return
        fault = self.server.next_fault(path)
        first = 0 if fault == "no-range" else int(self.headers.get("Range", "bytes=0-")[6:].split("-")[0])
        self.server.downloads.append((path, first))
        if first:
            headers["Content-Range"] = f"bytes {first}-{len(data) - 1}/{len(data)}"
        body = data[first:-1] + bytes([data[-1] ^ 1]) if fault == "corrupt" else data[first:]
        self.start(206 if first else 200, len(body), headers)
        self.wfile.write(body[: len(body) // 2])
        if fault == "stall":
            self.server.stalled.set()
            self.server.release.wait(60)
        if fault != "cut":
            self.wfile.write(body[len(body) // 2 :])

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        exists = name in self.server.repos
        if not exists:
            private = bool(asked.get("private")) or asked.get("visibility") == "private"
            self.server.add(name, {".gitattributes": b"*.whl filter=lfs\n"}, private=private)
        self.answer({"url": f"{self.server.url}/{name}"}, 409 if exists else 200)

    def settings(self, name):
        asked = json.loads(self.body)
        self.find(name, "")[0].private = bool(asked.get("private")) or asked.get("visibility") == "private"
        self.answer({})

    def validate(self):
        self.answer({"warnings": [], "errors": []})

    def preupload(self, name, revision):
        _, _, files = self.find(name, revision)
        ignored = files.get(".gitignore", b"").decode().split()
        rows = [
            {
                "path": path,
                "uploadMode": "lfs" if _is_lfs(path) else "regular",
                "shouldIgnore": path in ignored and "gitIgnore" not in json.loads(self.body),
                "oid": _oid(path, files[path]) if path in files else None,
            }
            for path in (row["path"] for row in json.loads(self.body)["files"])
        ]
        self.answer({"files": rows})

    def batch(self, _name):
        objects = json.loads(self.body)["objects"]
        for row in objects:
            if row["oid"] not in self.server.lfs:
                row["actions"] = {"upload": {"href": f"{self.server.url}/lfs/{row['oid']}"}}
        self.answer({"transfer": "basic", "objects": objects})

    def store(self, oid):
        self.server.lfs[oid] = self.body
        self.answer({})

    def commit(self, name, branch):
        fault = self.server.next_fault("commit")
        if fault == "cut":
            return
        if fault == "race":
            self.server.add(name, self.server.files(name, branch), branch=branch)
        _, parent, files = self.find(name, branch)
        header, *changes = (json.loads(line) for line in self.body.splitlines())
        if header["value"].get("parentCommit", parent) != parent:
            raise _Refused(412, "A commit has happened since")
        files = dict(files)
        for change in changes:
            kind, row = change["key"], change["value"]
            if kind == "deletedFile":
                del files[row["path"]]
            else:
                lfs = kind == "lfsFile"
                files[row["path"]] = self.server.lfs[row["oid"]] if lfs else base64.b64decode(row["content"])
        self.server.uploads.append(sorted(change["value"]["path"] for change in changes))
        commit = self.server.add(name, files, branch=branch)
        self.answer({"commitUrl": f"{self.server.url}/{name}/commit/{commit}", "commitOid": commit})
