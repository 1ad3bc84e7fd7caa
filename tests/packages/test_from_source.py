"""Packages from git, a checkout, an sdist or a plain folder, for one build or once for the host."""

import os
import resource
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.bundles import free_port, run, succeeds, ttbundle
from support.cards import put
from support.mirror import SITE, make_wheel, tiny_spec
from support.scene import MADE_UP_TOKEN

from ttbundle.runtime.bundle.lockfile import read_lock
from ttbundle.spec.values import parse_git

TENSTORRENT = 'kind = "tenstorrent"\nmesh = "N150"'
PYPROJECT = """\
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
[project]
name = "mine"
version = "1.0"
"""
# Like setuptools, it stamps the wheel with the time and litters the folder that it builds.
BACKEND = """\
import os, zipfile

def build_wheel(folder, config_settings=None, metadata_directory=None):
    open("litter", "w").close()
    with zipfile.ZipFile(f"{folder}/mine-1.0-py3-none-any.whl", "w") as wheel:
        wheel.comment = os.urandom(8)
        for name in os.listdir("mine"):
            wheel.write(f"mine/{name}")
        wheel.writestr("mine-1.0.dist-info/METADATA", "Metadata-Version: 2.1\\nName: mine\\nVersion: 1.0\\n")
        wheel.writestr("mine-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
    return "mine-1.0-py3-none-any.whl"
"""
PROJECT = {"pyproject.toml": PYPROJECT, "backend.py": BACKEND, "mine/__init__.py": "WORD = 'one'"}
MODELS = {
    "llama/generator_vllm.py": "import os, torch, pytz\nfrom . import layers\ndef f():\n    import infra",
    "llama/layers.py": "from models.llama.tests.util import pad\nfrom models.llama.demo import demo",
    "llama/demo/demo.py": "from loguru import logger",
    "llama/params.json": "{}",
    "llama/mesh.textproto": "mesh {}",
    "llama/kernel.cpp": "int main;",
    "llama/tests/util.py": "import pytest",
    "llama/tests/test_layers.py": "import pandas",
    "llama/tests/golden.json": "{}",
    "llama/cat.JPEG": "a picture",
    "llama/.env": "PASSWORD=1",
    "diffusion/pipeline.py": "import diffusers",
    "conftest.py": "",
}


def lay(folder, files):
    for name, text in files.items():
        put(folder / name, text)
    return folder


def git(folder, *args):
    identity = ("-c", "user.name=a", "-c", "user.email=a@example.org")
    return succeeds(run("git", *identity, *args, cwd=folder)).stdout.strip()


def commit(folder, files):
    git(lay(folder, files), "init", "-q", "-b", "main")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "A change")
    return git(folder, "rev-parse", "HEAD")


def pinned(bundle, name="mine"):
    return read_lock(bundle / "bundle.lock").find(name)


@pytest.fixture
def attempt(env, tmp_path):
    def attempt(*args, more_env=(), options=(), **spec):
        path = tiny_spec(tmp_path / "spec", **spec)
        command = ("build", path, "-o", tmp_path / "bundle", *args)
        return ttbundle(*command, env=env | dict(more_env), cwd=tmp_path, **dict(options))

    return attempt


def test_git_a_checkout_and_an_sdist_of_one_source_give_one_wheel(build, tmp_path):
    source = tmp_path / "source"
    sha = commit(source, PROJECT)
    with tarfile.open(tmp_path / "mine-1.0.tar.gz", "w:gz") as sdist:
        for name in PROJECT:
            sdist.add(source / name, f"mine-1.0/{name}")
    packages = []
    for given_source in (f"git+file://{source}@{sha[:7]}", f"Mine={source}", tmp_path / "mine-1.0.tar.gz"):
        packages.append(pinned(build("--wheel", given_source)))
        assert str(tmp_path) not in (tmp_path / "bundle/bundle.lock").read_text()
    assert len({package.sha256 for package in packages}) == 1
    assert [package.commit for package in packages] == [sha, sha, ""]
    assert packages[0].source_sha256 == packages[1].source_sha256 != ""
    assert git(source, "status", "--porcelain") == ""


def test_a_source_is_built_once_and_again_when_it_changes(attempt, tmp_path):
    commit(tmp_path / "source", PROJECT)
    assert "Building a wheel" in succeeds(attempt("--wheel", "source")).stderr
    assert "Building a wheel" not in succeeds(attempt("--wheel", "source")).stderr
    put(tmp_path / "source/mine/__init__.py", "WORD = 'two'")
    succeeds(attempt("--wheel", "source"))
    package = pinned(tmp_path / "bundle")
    assert b"two" in zipfile.ZipFile(tmp_path / "bundle/wheels" / package.file).read("mine/__init__.py")
    assert package.commit == ""  # No commit contains these files.


def test_a_branch_keeps_its_commit_until_an_upgrade(build, lock, tmp_path):
    first = commit(tmp_path / "source", PROJECT)
    rest = f'[packages.wheels]\nmine = "git+file://{tmp_path}/source@main"'
    assert lock(rest=rest).find("mine").commit == first
    second = commit(tmp_path / "source", {"mine/more.py": ""})
    assert pinned(build(rest=rest)).commit == first
    assert lock("--upgrade", rest=rest).find("mine").commit == second


def test_the_bundle_needs_neither_git_nor_the_source(build, env, tmp_path):
    sha = commit(tmp_path / "source", PROJECT)
    git(tmp_path / "source", "tag", "-am", "A release", "v1")
    bundle = build(rest=f'[packages.wheels]\nmine = "git+file://{tmp_path}/source@v1"')
    shutil.rmtree(tmp_path / "source")
    for wheel in (tmp_path / "store/tools").glob("wheel-*"):
        shutil.rmtree(wheel)
    succeeds(ttbundle("build", bundle, "--install", env=env))
    assert (bundle / f"venv/{SITE}/mine/__init__.py").read_text() == "WORD = 'one'"
    assert pinned(bundle).commit == sha
    assert str(tmp_path) not in (bundle / "bundle.toml").read_text()


def test_a_plain_folder_keeps_its_data_and_what_it_imports_and_loses_tests_and_media(
    attempt, mirror, tmp_path
):
    for name in ("loguru", "pytest", "pytz"):
        mirror.add_wheel(name, "1.0")
    source = tmp_path / "source"
    commit(source, {f"models/{name}": text for name, text in MODELS.items()} | {"engine.cpp": "huge"})
    # Neither the rest of the repository nor the media may be fetched, so the server need not have them.
    for name in ("engine.cpp", "models/llama/cat.JPEG"):
        blob = git(source, "rev-parse", f"HEAD:{name}")
        (source / ".git/objects" / blob[:2] / blob[2:]).unlink()
    built = succeeds(attempt("--wheel", f"git+file://{source}@main#subdirectory=models", "--install"))
    site = tmp_path / "bundle/venv" / SITE
    installed = {str(path.relative_to(site / "models")) for path in site.glob("models/**/*.*")}
    gone = {"llama/tests/test_layers.py", "llama/tests/golden.json", "llama/cat.JPEG", "llama/.env"}
    assert {name for name in installed if "__pycache__" not in name} == MODELS.keys() - gone - {"conftest.py"}
    assert all((site / f"{name}.py").exists() for name in ("loguru", "pytest", "pytz"))
    assert "also import infra." in built.stderr
    assert not [path for path in mirror.requests if "infra" in path]
    from_git = pinned(tmp_path / "bundle", "tt-metal-models")
    succeeds(attempt("--wheel", "source/models"))
    assert pinned(tmp_path / "bundle", "tt-metal-models").sha256 == from_git.sha256


@pytest.mark.parametrize(
    ("source", "code", "said"),
    [
        ("git+file://{source}@gone", 2, "has no branch, tag or commit gone"),
        ("git+file://{source}@" + "a" * 40, 2, "has no commit aaaa"),
        ("git+file://{source}@main#subdirectory=gone", 2, "has no folder gone"),
        ("git+file://{source}@main#subdirectory=../up", 2, "inside the repository"),
        ("git+http://me:s3cret@127.0.0.1:{port}/x@main", 8, "cannot read http://********@127.0.0.1"),
        ("git+git@example.org:a/b", 2, "must be git+URL@REF"),
        ("https://example.org/a/b", 2, "Write a repository as git+URL@REF"),
        ("other={source}", 2, "is the project mine, not other"),
        ("{source}/broken", 1, "the build of"),
        ("{source}/notes", 2, "is not a Python package"),
        ("{source}/gone", 2, "neither a file nor a folder"),
    ],
)
def test_each_way_that_a_source_can_fail_has_its_own_message(attempt, tmp_path, source, code, said):
    broken = {"broken/pyproject.toml": PYPROJECT, "broken/backend.py": "1 / 0", "notes/a.txt": ""}
    commit(tmp_path / "source", PROJECT | broken)
    source = source.format(source=tmp_path / "source", port=free_port())
    result = attempt("--wheel", source, more_env={"no_proxy": "127.0.0.1"})
    assert (result.returncode, said in result.stderr) == (code, True), result.stderr
    assert "s3cret" not in result.stderr
    assert not (tmp_path / "bundle").exists()


def test_without_git_a_git_source_says_so_and_a_checkout_still_builds(attempt, tmp_path):
    commit(tmp_path / "source", {"mine/__init__.py": ""})
    no_git = {"PATH": str(Path(sys.executable).parent)}
    assert "needs git" in attempt("--wheel", f"git+file://{tmp_path}/source@main", more_env=no_git).stderr
    succeeds(attempt("--wheel", "source/mine", more_env=no_git))


def test_a_huge_source_is_refused_before_it_is_read(attempt, tmp_path):
    os.truncate(put(lay(tmp_path / "mine", {"a.py": ""}) / "dump.bin", ""), 10**12)
    cap = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))}
    result = attempt("--wheel", "mine", options=cap)
    assert (result.returncode, "too much to build a wheel from" in result.stderr) == (2, True)


@pytest.mark.parametrize("source", ["source", "source/mine"])
def test_no_secret_enters_a_wheel(attempt, tmp_path, source):
    folder = lay(tmp_path / "source", PROJECT | {"mine/.env": MADE_UP_TOKEN, "mine/up.py": MADE_UP_TOKEN})
    (folder / "mine/notes.txt").symlink_to(put(tmp_path / "private.txt", "my diary"))
    refused = attempt("--wheel", source)
    assert (refused.returncode, "mine/up.py" in refused.stderr) == (2, True)
    (folder / "mine/up.py").unlink()
    succeeds(attempt("--wheel", source))
    (wheel,) = (tmp_path / "bundle/wheels").iterdir()
    assert [name for name in zipfile.ZipFile(wheel).namelist() if "-info" not in name] == ["mine/__init__.py"]


@pytest.mark.parametrize(
    ("name", "source", "said"),
    [
        ("mine", "source/mine", "mine/up.py"),
        ("other", "source", "is the project mine, not other"),
        ("notes", "source/notes", "is not a Python package"),
        ("huge", "source/.huge", "too much to build a wheel from"),
        ("mine", "source/notes/a.txt", "is not a wheel"),
    ],
)
def test_check_refuses_a_source_that_build_would(tmp_path, name, source, said):
    lay(tmp_path / "source", PROJECT | {"mine/up.py": MADE_UP_TOKEN, "notes/a.txt": ""})
    os.truncate(put(tmp_path / "source/.huge/dump.bin", ""), 10**12)
    result = ttbundle("check", tiny_spec(tmp_path, packages=f'wheels.{name} = "{source}"'))
    assert (result.returncode, f"packages.wheels.{name} " in result.stderr) == (2, True)
    assert said in result.stderr


def test_the_host_supplies_what_a_spec_needs_and_names_no_source_for(attempt, tmp_path):
    config = {"XDG_CONFIG_HOME": str(tmp_path / "config")}
    refused = attempt(target=TENSTORRENT, more_env=config)
    assert (refused.returncode, "needs `models`" in refused.stderr) == (2, True)
    assert str(tmp_path / "config/ttbundle/config.toml") in refused.stderr

    make_wheel(tmp_path / "config/wheels", "vllm-tt-plugin", "0.1.0")
    lay(tmp_path / "tt-metal/models", {"llama.py": ""})
    text = f'[wheels]\nvllm_tt_plugin = "../wheels"\ntt-metal-models = "{tmp_path}/tt-metal/models"'
    put(tmp_path / "config/ttbundle/config.toml", text)
    own = make_wheel(tmp_path, "vllm-tt-plugin", "0.2.0")
    rest = f'[packages.wheels]\nvllm-tt-plugin = "{own}"'
    built = succeeds(attempt(target=TENSTORRENT, rest=rest, more_env=config))
    assert ("Taking tt-metal-models" in built.stderr, "Taking vllm-tt" in built.stderr) == (True, False)
    assert pinned(tmp_path / "bundle", "vllm-tt-plugin").version == "0.2.0"

    put(tmp_path / "spec/adapter/mine.py", "import torch\nfrom torchvision import io, models")
    adapter = '[adapter]\narch = "A"\nmain_class = "mine:Model"\ncode = "adapter"'
    succeeds(attempt(target=TENSTORRENT, rest=adapter, more_env=config))
    assert [each.name for each in read_lock(tmp_path / "bundle/bundle.lock").wheels] == ["vllm-tt-plugin"]
    for code in (
        "from models.llama import Llama",
        "import os.path as p, models.llama",
        "\ufeffimport models",
    ):
        put(tmp_path / "spec/adapter/mine.py", code)
        assert "needs `models`" in attempt(target=TENSTORRENT, rest=adapter).stderr


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[wheel]", "wheel is not a setting; did you mean wheels?"),
        ("wheels.tt-metal-model = '.'", "did you mean tt-metal-models?"),
        ("wheels.tt-metal-models = 1", "wheels.tt-metal-models must be text, in quotes"),
        ("wheels.tt-metal-models = 'gone'", "which does not exist"),
        ("format = 2", "upgrade it"),
    ],
)
def test_a_mistake_in_the_hosts_config_is_named_with_its_file(attempt, tmp_path, text, said):
    put(tmp_path / "ttbundle/config.toml", text)
    result = attempt(target=TENSTORRENT, more_env={"XDG_CONFIG_HOME": str(tmp_path)})
    assert (result.returncode, said in result.stderr, "config.toml: " in result.stderr) == (2, True, True)


@given(
    st.sampled_from(["https://host/a/b", "ssh://git@host:22/a/b.git", "file:///my code/b"]),
    st.from_regex(r"[a-z0-9][a-z0-9./-]{0,9}", fullmatch=True),
    st.from_regex(r"[a-z]{1,5}(/[a-z]{1,5})?", fullmatch=True),
)
def test_a_git_address_comes_apart_into_what_it_was_made_of(url, ref, folder):
    assert parse_git(f"git+{url}@{ref}#subdirectory={folder}/") == (url, ref, folder)
    assert parse_git(f"git+{url}") == (url, "HEAD", "")
