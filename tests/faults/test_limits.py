"""Input past a limit is refused within seconds, under a cap of 1 GB on memory."""

import os
import sys

import pytest
from support.scene import SHARD
from support.small import put

CHECK, BUILD, SERVE = ("check", "tt.toml"), ("build", "tt.toml"), ("serve", "tt.toml", "--print")
INIT = ("init", "model", "--target", "cpu")


def huge(path):
    """It starts like a shard with a header of 3 GB."""
    put(path).write_bytes((3 << 30).to_bytes(8, "little"))
    os.truncate(path, 4 << 30)


def maze(path):
    """Each folder has two links to the next, so there are a billion ways down."""
    for number in range(30):
        (path / str(number)).mkdir(parents=True)
        for name in "ab":
            (path / str(number) / name).symlink_to(f"../{number + 1}")
    (path / "30").mkdir()


@pytest.mark.parametrize(
    ("name", "spoil", "commands"),
    [
        ("model/model.safetensors.index.json", huge, [CHECK, INIT, SERVE]),
        (f"model/{SHARD}", huge, [CHECK, INIT, SERVE]),
        ("model/maze", maze, [CHECK, BUILD]),
        ("adapter/mine.py", huge, [CHECK, BUILD, SERVE]),
        ("adapter/maze", maze, [CHECK]),
        ("source/big.py", huge, [(*BUILD, "--wheel", "source")]),
        ("tt.lock", huge, [BUILD]),
    ],
)
def test_it_is_refused_quickly_with_the_limit(scene, name, spoil, commands):
    scene.tt_bundle()
    spoil(scene / name)
    for command in commands:
        capped = ("timeout", "30", "prlimit", f"--as={1 << 30}", sys.executable, "-m", "ttbundle")
        result = scene.run(*capped, *command)
        assert result.returncode in (1, 2), command
        assert any(words in result.stderr for words in ("limit", "more than", "larger than")), result.stderr
        assert "Traceback" not in result.stderr
