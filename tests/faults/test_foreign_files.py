"""Files that are not ttbundle's survive every command that writes, in any order.

TTBUNDLE_TEST_SCATTERS sets how many seeds are tried.
"""

import os
import random
import re

import pytest
from support.scene import PLUGIN, SHARD
from support.small import put

SEEDS = range(int(os.environ.get("TTBUNDLE_TEST_SCATTERS", "1")))
# Names that ttbundle uses somewhere, or that a careless pattern would take for its own.
NAMES = (
    *("notes.txt", "helper.py", "cache.json", "status.json", "config.json", "server.log", "x.tmp", SHARD),
    *("tmp/run42/result", "__pycache__/notes.txt", "evals/cache.json", "model-dir-old/a", ".hidden/a"),
    *("packages/a", "tools/a", "7.0.0/a", "entries/mine.json", "8000/a", "x.new/a", ".partial/a"),
)
ROOTS = ("tt", "store", "state", "shared")
EMPTIED = r"/(tensors|kernels|\.run/code-[\d-]+|\.saved)(/|$)"
"""The folders that the docs say are ttbundle's alone, and the one where it saves files."""


def scatter(scene, chance, files):
    """Put new files into random folders, and edit a few of the bundle's own."""
    for root in ROOTS:
        folders = sorted({scene / root, *(path.parent for path in (scene / root).rglob("*"))})
        folders = [each for each in folders if not re.search(EMPTIED, str(each))]
        # The launcher's many folders would otherwise get most of the files.
        weights = [1 / len(each.relative_to(scene.folder).parts) ** 2 for each in folders]
        for folder in chance.choices(folders, weights, k=12 if root == "tt" else 4):
            path = folder / chance.choice(NAMES)
            if not os.path.lexists(path) and not any(parent.is_file() for parent in path.parents):
                files[path] = put(path, f"# {len(files)} is mine\n").read_bytes()
    for name in chance.sample(["vllm_models/tt/mine.py", "README.md", "bundle.toml", "install.sh"], 2):
        if (path := scene / "tt" / name) not in files:
            files[path] = put(path, f"{path.read_text()}# {len(files)} is mine\n").read_bytes()


def lost(scene, files):
    saved = {path.read_bytes() for path in scene.folder.glob("*/.saved/**/*") if path.is_file()}
    return [
        str(path.relative_to(scene.folder))
        for path, content in files.items()
        if content not in saved and not (path.is_file() and path.read_bytes() == content)
    ]


def carry_out(scene, command):
    if command == ["run.sh"]:
        started = scene.run_sh("tt", "--detach", "--port", "0")
        scene.run_sh("tt", "--stop")
        return started
    return scene.prepare("tt") if command == ["prepare_model_dir.py"] else scene.ttbundle(*command)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_foreign_file_is_intact_or_saved_after_each_command(scene, seed):
    chance, files = random.Random(seed), {}
    scene.env |= {"TTBUNDLE_STATE_DIR": str(scene / "state"), "TT_CACHE_PATH": str(scene / "shared")}
    scene.cards("p150a")
    scene.tt_bundle(weights='repo = "org/model"')
    scene.serve("tt")
    scene.must("stop", "tt")
    scene.must("push", "tt", "me/tt")
    scene.must("pack", "tt", "--weights", "--warm", "-o", "tt.tar.zst")
    scene.edit("adapter/mine.py", "import os", "# The next version.\nimport os")
    commands = [
        ["build", "tt.toml"],
        ["build", "./tt"],
        ["build", "tt.toml", "--upgrade", "--wheel", PLUGIN],
        ["pull", "me/tt", "-o", "tt"],
        ["unpack", "tt.tar.zst", "-o", "tt"],
        ["verify", "tt", "--repair"],
        ["caches", "tt", "--prune"],
        ["cache", "prune", "--days", "0"],
        ["prepare_model_dir.py"],
        ["run.sh"],
    ]
    chance.shuffle(commands)
    worked = 0
    for command in commands:
        scatter(scene, chance, files)
        result = carry_out(scene, command)
        assert "Traceback" not in result.stderr, command
        assert not lost(scene, files), command
        worked += not result.returncode
    # A refusal loses nothing either, but a run of nothing else would prove little.
    assert worked > len(commands) // 2
