import shutil

import pytest
from support.bundles import clean_env, run, succeeds
from support.hub import LocalHub, tiny_model
from support.small import small_bundle

from ttbundle.ship.archive.pack import pack


@pytest.fixture(scope="package")
def hub():
    with LocalHub() as server:
        yield server


@pytest.fixture(scope="package")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("archive")


@pytest.fixture(scope="package")
def env(home, hub):
    return clean_env(TTBUNDLE_CACHE_DIR=home / "store", **hub.env(home / "hf"))


@pytest.fixture(scope="package")
def make(home, env):
    def make(folder, spec, **options):
        small_bundle(folder, spec, home / "store", **options)
        succeeds(run(folder / "prepare_model_dir.py", env=env))
        return folder

    return make


@pytest.fixture(scope="package")
def spec(hub):
    commit = hub.add("org/tiny", tiny_model())
    return f'name = "tiny"\n[weights]\nrepo = "org/tiny"\nrevision = "{commit}"\n[target]\nkind = "cpu"\n'


@pytest.fixture(scope="package")
def original(home, make, spec):
    return make(home / "original/tiny", spec)


@pytest.fixture
def bundle(original, tmp_path):
    return shutil.copytree(original, tmp_path / "my bundle", symlinks=True)


@pytest.fixture
def local(tmp_path, make):
    """A bundle with local weights."""
    (tmp_path / "model").mkdir()
    for name, data in tiny_model().items():
        (tmp_path / "model" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "model" / name).write_bytes(data)
    return make(tmp_path / "local", 'name = "own"\n[weights]\npath = "model"\n[target]\nkind = "cpu"\n')


@pytest.fixture
def packed(tmp_path):
    def packed(folder, environ=None, *, weights=False, warm=False, keep_edits=False):
        output = tmp_path / "out.tar.zst"
        return pack(folder, output, environ or {}, weights=weights, warm=warm, keep_edits=keep_edits).archive

    return packed
