"""One user's folder, with a store, a Hub and a Hub cache of its own, in which commands run as typed."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

from support.bundles import clean_env, run, succeeds
from support.cards import Cards
from support.hub import tiny_model
from support.small import put
from support.stand_in import about

from ttbundle.runtime.base.tree import scan
from ttbundle.runtime.bundle import STAMP, open_bundle
from ttbundle.runtime.packages.contents import write_contents

SHARD = "model-00001-of-00002.safetensors"
COMMIT = "a" * 40
MADE_UP_TOKEN = "hf_" + "A" * 34
PLUGIN = "vllm_tt_plugin-0.1.0-py3-none-any.whl"
_ADAPTER = """\
import os, pathlib

def load(args):
    # As ttnn.as_tensor does, take the cached file if there is one, or else convert and write it.
    needed, file = str({tensor}), pathlib.Path(os.environ["TT_CACHE_PATH"], "w.tensorbin")
    if not file.exists():
        file.write_text(needed)
    return {{"needed": needed, "loaded": file.read_text()}}
"""
_TENSTORRENT = """\
name = "tt"
[weights]
{weights}
[target]
kind = "tenstorrent"
mesh = "P150"
[adapter]
arch = "LlamaForCausalLM"
main_class = "{module}:Model"
code = "adapter"
[serve]
max_num_seqs = 4
block_size = 64
max_model_len = 1024
[env]
STAND_IN_MODEL = "{module}"
"""


class Scene:
    """`scene / "name"` is a path in the folder. The Hub has org/model at COMMIT."""

    def __init__(self, folder, runtime, hub):
        self.folder, self.hub, self.started = folder, hub, set()
        hub.add("org/model", tiny_model() | {"chat_template.jinja": b"{{ real }}"}, commit=COMMIT)
        self.env = clean_env(
            TTBUNDLE_CACHE_DIR=folder / "store",
            TTBUNDLE_RUNTIME_DIR=runtime,
            **hub.env(folder / "hf", login=True),
        )

    def __truediv__(self, name):
        return self.folder / name

    def run(self, *command, **env):
        return run(*command, env=self.env | env, cwd=self.folder)

    def ttbundle(self, *args, **env):
        return self.run(sys.executable, "-m", "ttbundle", *args, **env)

    def must(self, *args, **env):
        return succeeds(self.ttbundle(*args, **env))

    def run_sh(self, bundle, *args, **env):
        self.started.add(bundle)
        return self.run(self / bundle / "run.sh", *args, **env)

    def prepare(self, bundle, **env):
        return self.run(self / bundle / "prepare_model_dir.py", **env)

    def serve(self, bundle, *args):
        """Start a server on a free port, and return the port and what the server's processes see."""
        started = succeeds(self.run_sh(bundle, "--detach", "--json", "--port", "0", *args))
        port = json.loads(started.stdout)["port"]
        return port, about(port)

    def stop_all(self):
        for bundle in (name for name in self.started if (self / name / "run.sh").exists()):
            for status in json.loads(self.run_sh(bundle, "--status", "--json").stdout or "[]"):
                if status["state"] not in ("stopped", "failed"):
                    self.run_sh(bundle, "--stop", "--force", "--port", status["port"])

    def edit(self, name, old, new):
        text = (self / name).read_text()
        assert old in text
        (self / name).write_text(text.replace(old, new))

    def holding(self, folder, content):
        """The files below `folder`, .saved/ included, that contain these bytes."""
        return [
            path for path in (self / folder).rglob("*") if path.is_file() and content in path.read_bytes()
        ]

    def model(self, name, fill=1):
        (self / name).mkdir(exist_ok=True)
        for file, content in tiny_model(fill).items():
            (self / name / file).write_bytes(content)
        return self / name

    def cards(self, *boards):
        self.env["TTBUNDLE_HOST_ROOT"] = str(self / "host")
        cards = Cards(self / "host", *boards).with_sfpi("7.89.0")
        for position in range(cards.count):
            cards.pids_file(position).unlink()  # The stand-in opens no chip.
        return cards

    def spec(self, name, weights, more=""):
        return put(self / f"{name}.toml", f'name = "{name}"\n[weights]\n{weights}\n{more}')

    def cpu_bundle(self, name, weights=None, more="", fill=1):
        """Build and "install" a bundle, by default of a model in the folder <name>-model."""
        weights = weights or f'path = "{self.model(f"{name}-model", fill).name}"'
        self.must("build", self.spec(name, weights, more))
        return self.install_stand_in(name)

    def tt_bundle(self, tensor="1", module="mine", weights='path = "model"'):
        """The bundle tt, whose model caches the value of the expression `tensor` as its one tensor."""
        self.model("model")
        put(self / "adapter" / f"{module.replace('.', '/')}.py", _ADAPTER.format(tensor=tensor))
        put(self / "tt.toml", _TENSTORRENT.format(module=module, weights=weights))
        with zipfile.ZipFile(self / PLUGIN, "w") as wheel:
            metadata = "Metadata-Version: 2.1\nName: vllm-tt-plugin\nVersion: 0.1.0\n"
            wheel.writestr("vllm_tt_plugin-0.1.0.dist-info/METADATA", metadata)
        self.must("build", "tt.toml", "--wheel", PLUGIN)
        return self.install_stand_in("tt")

    def install_stand_in(self, name, python=sys.executable):
        """Give a bundle an environment that contains the stand-in vLLM and empty Tenstorrent packages."""
        bundle = open_bundle(self / name, {})
        site = f'$(dirname "$0")/../{bundle.lock.site_packages}'
        script = f'#!/bin/sh\nexport PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}{site}"\nexec "{python}" "$@"\n'
        put(bundle.python, script).chmod(0o755)
        for file in ("ttnn/__init__.py", "ttnn/build/lib/_ttnncpp.so", "vllm_tt_plugin/worker.py"):
            put(bundle.site_packages / file, "")
        shutil.copy(Path(__file__).with_name("stand_in_vllm.py"), bundle.site_packages / "vllm.py")
        write_contents(bundle.venv, {"0" * 64: scan(bundle.venv)})
        put(bundle.venv / STAMP, json.dumps({"format": 1, "lock": bundle.lock.digest}))
        return bundle.root
