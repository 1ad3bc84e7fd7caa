"""The real ttnn compiles no kernel twice. The mock's stand-in compiler counts its runs."""

import shutil
import subprocess
import tempfile

import pytest
from support.cards import put
from support.plans import prepare_launch

from ttbundle.runtime.base.files import make_private
from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.launch.host import lay_out
from ttbundle.runtime.launch.options import parse_options
from ttbundle.runtime.launch.plan import exposure_for, plan_launch
from ttbundle.runtime.targets.tenstorrent import Tenstorrent

pytestmark = pytest.mark.stack

# The engine may be a process that inherits no descriptor, so the program runs in such a one.
PARENT = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]], check=True)"
PROGRAM = """
import ttnn
mesh = ttnn.open_mesh_device(ttnn.MeshShape(1, 1))
ones = ttnn.ones([32, 32], dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=mesh)
ttnn.add(ones, ones)
ttnn.close_mesh_device(mesh)
"""


def test_no_kernel_is_compiled_again_while_ttnn_is_the_same(tt_bundle, environ, tmp_path):
    log = tmp_path / "compiler-runs"
    environ |= {"VENV": str(tt_bundle / "venv"), "MESH_DEVICE": "P150", "TTBUNDLE_CACHE_DIR": str(tmp_path)}

    def copy(source, name, *without):
        ignore = shutil.ignore_patterns("venv", "model-dir", ".hf", "sfpi", *without)
        return shutil.copytree(source, tmp_path / name, symlinks=True, ignore=ignore)

    def compiler_runs(root, *argv, **env):
        argv, env = ["--mock-mesh", *argv], environ | env
        launch, options = prepare_launch(open_bundle(root, env), env, argv)[0], parse_options(argv, env)
        make_private(launch.private_dir)
        with Tenstorrent().claim(launch, print) as claim:
            plan = plan_launch(launch, options, exposure_for(launch, options), claim.plan)
            counted = f"\necho >>'{log}'\noutput="
            files = {path: text.replace("\noutput=", counted) for path, text in plan.files.items()}
            lay_out(plan._replace(files=files))
            put(log, "")
            command = [plan.argv[0], "-c", PARENT, PROGRAM]
            subprocess.run(command, env=plan.env, cwd=plan.cwd, check=True, timeout=300)
        return len(log.read_text())

    first = copy(tt_bundle, "first", ".cache")
    assert compiler_runs(first) > 10
    counts = {
        "new weights": compiler_runs(first, TT_MODEL_WEIGHTS_REVISION="c" * 40),
        "a logging variable": compiler_runs(first, "--env", "VLLM_LOGGING_LEVEL=DEBUG"),
        "a second bundle": compiler_runs(copy(tt_bundle, "second bundle", ".cache")),
    }
    put(next(first.glob("vllm_models/*/")) / "edit.py", "print()")
    counts["an adapter edit"] = compiler_runs(first)
    # Another user has a copy of the folder, and a private directory of their own.
    with tempfile.TemporaryDirectory(dir="/tmp") as theirs:
        counts["another user"] = compiler_runs(copy(first, "theirs"), TTBUNDLE_RUNTIME_DIR=theirs)
    assert counts == dict.fromkeys(counts, 0)
