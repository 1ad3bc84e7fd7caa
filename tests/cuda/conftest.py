import pytest
from support.gpus import Gpus

from ttbundle.runtime.base.tree import Tree, scan
from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.packages.contents import write_contents


@pytest.fixture
def host(scene):
    """Gives the scene a host with these GPUs."""
    scene.env["TTBUNDLE_HOST_ROOT"] = str(scene / "host")
    return lambda *models, **how: Gpus(scene / "host", *models, **how)


@pytest.fixture
def build(scene, host):
    """Builds a cuda bundle. Given a host's GPUs, it also gets a stand-in vLLM that computes on them."""

    def build(name, count=1, gpus=None, more=""):
        weights = f'path = "{scene.model(f"{name}-model").name}"'
        scene.must("build", scene.spec(name, weights, f'[target]\nkind = "cuda"\ngpus = {count}\n{more}'))
        if gpus:
            scene.install_stand_in(name)
            bundle = open_bundle(scene / name, {})
            gpus.serve_with(bundle.site_packages / "vllm.py")
            files = {name: file for name, file in scan(bundle.venv).files.items() if name[0] != "."}
            write_contents(bundle.venv, {"0" * 64: Tree(files)})
        return scene / name

    return build
