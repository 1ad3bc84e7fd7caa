"""The import check, on a made-up plugin that adds the adapter's folder to the path as the real one does."""

import sys

import pytest
from support.bundles import clean_env, run, succeeds
from support.small import put

PLUGIN = """
import os, sys
def load_general_plugins():
    sys.path.append(os.environ["EXTRA_MODELS_DIR"] + "/mine")
"""
REGISTRY = """
from types import SimpleNamespace as Has
ModelRegistry = Has(models={"TTLlama": Has(module_name="models.llama", class_name="Model")})
"""
CHECK = """
from types import SimpleNamespace as Has
from ttbundle.runtime.targets.tenstorrent import import_check
import_check.plugin_calls = lambda folder: []
model = Has(adapter=Has(arch="Llama", main_class="models.llama:Model"), config={})
print(*import_check.whole_stack(model))
"""


@pytest.mark.parametrize(("installed", "refused"), [("theirs", True), ("mine", False), (None, False)])
def test_an_installed_module_never_runs_in_place_of_the_adapters_own(tmp_path, installed, refused):
    site, own = tmp_path / "site", tmp_path / "vllm_models/mine/models/llama.py"
    put(site / "ttnn.py", "")
    put(site / "vllm/plugins.py", PLUGIN)
    put(site / "vllm/platforms.py", "from vllm_tt_plugin.worker import current_platform")
    put(site / "vllm/model_executor/models/registry.py", REGISTRY)
    put(site / "vllm_tt_plugin/worker.py", "class Platform: ...\ncurrent_platform = Platform()")
    put(own, "class Model: 'mine'")
    if installed:
        put(site / "models/llama.py", f"class Model: '{installed}'")
    env = clean_env(PYTHONPATH=site, EXTRA_MODELS_DIR=tmp_path / "vllm_models")
    said = succeeds(run(sys.executable, "-c", CHECK, env=env)).stdout
    assert said.startswith(f"{site}/models/llama.py would run in place of {own}") if refused else said == "\n"
