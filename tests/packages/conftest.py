import pytest
from support.bundles import succeeds, ttbundle
from support.mirror import tiny_spec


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
