import os

import pytest


@pytest.fixture
def name():
    """Names reach every server of this user's, so no other on the host may have this one."""
    return f"m{os.urandom(5).hex()}"


@pytest.fixture
def elsewhere(scene):
    """Runs ttbundle from a folder that contains no bundle."""
    (scene / "elsewhere").mkdir()
    return lambda *args, **env: scene.run("env", "-C", "elsewhere", "ttbundle", *args, **env)
