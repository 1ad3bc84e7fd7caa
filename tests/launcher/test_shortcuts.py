"""The shortcuts in vLLM's start give what the long way gives."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import ttbundle

ERRAND = """
import os, threading, time
from ttbundle.runtime.engine.fork import Errand
{before}
print(Errand(lambda: {work}).result())
"""
COMPARE = """
import copy, json, os, sys
from importlib import metadata
from pathlib import Path
from ttbundle.runtime.engine.shortcuts import importing_vllm, shortcuts

opened, programs = set(), []
sys.addaudithook(lambda event, args: event == "open" and opened.add(str(args[0])))
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and programs.append(args[1][0]))
with shortcuts(), importing_vllm():
    import vllm.entrypoints.cli.serve
    packages = metadata.packages_distributions()
found = {"compiler imported": "torch._inductor.lowering" in sys.modules}
found["every model read"] = any(name.endswith("modeling_bert.py") for name in opened)
found["same packages"] = packages == metadata.packages_distributions()

import torch._inductor.graph
found["compiler amended"] = "vllm::any" in torch._inductor.graph.FALLBACK_ALLOW_LIST

import transformers.utils.import_utils as indexer
models = Path(indexer.__file__).parents[1] / "models"
index = indexer.create_import_structure_from_path
found["same index"] = index(models) == index(models / "../models")

from vllm.model_executor.models import registry
llama = registry.ModelRegistry.models["LlamaForCausalLM"]
copies, wait = [], os.waitpid
os.waitpid = lambda pid, flags: copies.append(pid) or wait(pid, flags)
info = llama.inspect_model_cls()
found["copy cleared up"] = bool(copies) and not list(Path("/dev/shm").glob(f"*_{copies[0]}_*"))
found["inspected anew"] = sys.executable in programs or llama.module_name in sys.modules
found["same model"] = info == type(info).from_model_cls(llama.load_model_cls())

from vllm.tokenizers import get_tokenizer, hf
first = get_tokenizer(sys.argv[1])
second, text = hf.copy.deepcopy(first), "<|im_start|>Caf\\xe9 \\u6771\\u4eac 123\\n"
found["same tokens"] = second.encode(text) == copy.deepcopy(first).encode(text)
found["own tokenizer"] = hf.copy is not copy and second.backend_tokenizer is not first.backend_tokenizer
print(json.dumps(found))
"""


def output_of(python, code, *args, **env):
    env |= {"PYTHONPATH": str(Path(ttbundle.__file__).parents[1])}
    done = subprocess.run([python, "-B", "-c", code, *args], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


@pytest.mark.parametrize(
    ("before", "work", "result"),
    [
        ("ours = os.getpid()", "os.getpid() != ours", "True"),
        ("", "1 / 0", "None"),
        ("", "os.kill(os.getpid(), 9)", "None"),
        ("threading.Thread(target=time.sleep, args=(60,), daemon=True).start()", "1", "None"),
        ("device = open('/dev/zero')", "1", "None"),
    ],
    ids=["clean", "fails", "killed", "thread", "device"],
)
def test_an_errand_gives_a_result_only_from_a_clean_copy_that_finished(before, work, result):
    assert output_of(sys.executable, ERRAND.format(before=before, work=work)) == result


@pytest.mark.stack
def test_on_real_vllm_each_shortcut_is_taken_and_changes_no_result(cpu_bundle, tmp_path):
    env = {"HOME": str(tmp_path), "USER": "test", "HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    found = json.loads(output_of(cpu_bundle / "venv/bin/python", COMPARE, cpu_bundle / "model-dir", **env))
    assert {name for name, true in found.items() if not true} == {
        "compiler imported",
        "every model read",
        "inspected anew",
    }
