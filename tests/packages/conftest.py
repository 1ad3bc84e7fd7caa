import pytest
from support.bundles import succeeds, ttbundle
from support.hub import LocalHub
from support.mirror import tiny_spec

from ttbundle.runtime.bundle.lockfile import read_lock


@pytest.fixture
def env(mirror, tmp_path):
    return mirror.env(tmp_path / "store")


@pytest.fixture
def build(env, tmp_path):
    """Builds the tiny spec, as it is written by these arguments, into tmp_path/bundle."""

    def build(*args, folder="bundle", **spec):
        path = tiny_spec(tmp_path / "spec", **spec)
        succeeds(ttbundle("build", path, "-o", tmp_path / folder, *args, env=env))
        return tmp_path / folder

    return build


@pytest.fixture
def lock(env, tmp_path):
    def lock(*args, **spec):
        path = tiny_spec(tmp_path / "spec", **spec)
        succeeds(ttbundle("lock", path, *args, env=env))
        return read_lock(path.with_suffix(".lock"))

    return lock


@pytest.fixture
def hub(env, tmp_path):
    with LocalHub() as hub:
        env.update(
            {name: value for name, value in hub.env(tmp_path / "hf").items() if name.startswith("HF_")}
        )
        yield hub
