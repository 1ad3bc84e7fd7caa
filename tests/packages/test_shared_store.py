"""TTBUNDLE_CACHE_DIR may name a folder that holds other things too."""

import os

import pytest
from support.small import put


@pytest.mark.xfail(reason="a known fault")
def test_using_and_pruning_the_store_leave_the_users_files(scene):
    mine = [put(scene / "store" / name) for name in ("tmp/run42/a", "tools/deploy.sh", "packages/mylib/a.py")]
    for path in (*mine, mine[-1].parent):
        os.utime(path, (0, 0))
    scene.cpu_bundle("a", 'repo = "org/model"')
    scene.must("push", "a", "me/a")
    scene.must("pull", "me/a", "-o", "b")
    scene.must("cache", "prune")
    assert [path for path in mine if not path.exists()] == []
