import compileall
from dataclasses import replace

import pytest
from support.bundles import offline_env, succeeds, ttbundle
from support.hub import safetensors, tiny_model
from support.small import put
from support.stand_in import stand_in_bundle

from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.bundle.plan import Profile


@pytest.fixture(scope="session")
def qwen36(tmp_path_factory):
    """A recipe with a drafter, another model's config, and wheels that are not pinned yet."""
    folder = tmp_path_factory.mktemp("export") / "qwen36"
    succeeds(ttbundle("build", "qwen36", "-o", folder, env=offline_env()))
    return open_bundle(folder, {})


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Installed, for the CPU, with local weights, at a path that needs every kind of quoting."""
    folder = tmp_path_factory.mktemp("export")
    root = stand_in_bundle(folder).rename(folder / "a b%h $HOME \"c' \\é\n;")
    compileall.compile_dir(root / ".ttbundle", quiet=1)
    return open_bundle(root, {})


@pytest.fixture(scope="session")
def gpus(tmp_path_factory):
    """A recipe for two NVIDIA GPUs, with local weights and a LoRA adapter named sql."""
    folder = tmp_path_factory.mktemp("export")
    lora = {
        "sql/adapter_config.json": b'{"r": 4}',
        "sql/adapter_model.safetensors": safetensors(["a"], 1, 64),
    }
    for name, content in ({f"model/{name}": data for name, data in tiny_model().items()} | lora).items():
        put(folder / name).write_bytes(content)
    spec = 'name = "gpus"\nweights.path = "model"\nlora.sql = "./sql"\ntarget = {kind = "cuda", gpus = 2}'
    succeeds(ttbundle("build", put(folder / "gpus.toml", spec), "-o", folder / "gpus", env=offline_env()))
    return open_bundle(folder / "gpus", {})


@pytest.fixture(scope="session")
def on_mesh(qwen36):
    def change(mesh, arch):
        plan = replace(qwen36.plan, adapter=None, profiles={"default": Profile("default", arch, mesh)})
        return replace(qwen36, plan=plan)

    return change
