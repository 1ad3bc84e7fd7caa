import shutil
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.hub import safetensors, tiny_model

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.weights.local import copy_local
from ttbundle.runtime.weights.selection import read_index, serving_files
from ttbundle.runtime.weights.shards import tensor_names

FIRST = "model-00001-of-00002.safetensors"


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "model", tiny_model())


def test_local_weights_are_copied_once_and_need_no_install_or_original(folder, source):
    write(source, {"optimizer.pt": b"x", "credentials.json": b"secret", "train.py": b""})
    folder.build(local=source)
    assert not (folder.root / "weights" / FIRST).samefile(source / FIRST)
    shutil.rmtree(source)
    shutil.rmtree(folder.root / "venv")

    folder.prepare()

    assert folder.served() == tiny_model()
    assert (folder.root / "model-dir" / FIRST).samefile(folder.root / "weights" / FIRST)


def test_a_snapshots_links_are_followed(hub, folder):
    hub.add("org/model", tiny_model())
    folder.build(local=folder.fill_cache("org/model"))
    assert folder.contents(folder.root / "weights") == tiny_model()
    assert not any(path.is_symlink() or path.stat().st_nlink > 1 for path in folder.root.glob("weights/*"))


def test_copying_again_touches_only_what_changed_and_saves_edits(folder, source):
    weights = folder.build(local=source).root / "weights"
    inodes = {name: (weights / name).stat().st_ino for name in tiny_model()}
    assert copy_local(source, weights) == copy_local(weights, weights) == folder.bundle().plan.weights.files
    write(source, {FIRST: tiny_model(2)[FIRST]})
    write(weights, {"config.json": b"mine"})

    folder.build(local=source)

    assert folder.contents(weights) == folder.contents(source)
    assert {name for name in inodes if (weights / name).stat().st_ino != inodes[name]} == {
        FIRST,
        "config.json",
    }
    assert folder.saved() == {"config.json": b"mine"}


def test_with_a_separate_state_local_weights_are_not_copied_there(folder, source, tmp_path):
    state = {"TTBUNDLE_STATE_DIR": str(tmp_path / "state")}
    folder.build(local=source).prepare(**state)
    assert folder.locate(**state).model_dir == folder.root / "weights"


def test_local_weights_take_a_config_from_the_hub(hub, folder, source):
    base = {"config.json": b'{"base": 1}'}
    folder.build(local=source, config_from=("org/base", hub.add("org/base", base))).prepare()
    assert folder.served() == tiny_model() | base


def test_changed_local_weights_and_a_revision_override_are_refused(folder, source):
    folder.build(local=source)
    assert "has local weights" in folder.prepare(code=2, TT_MODEL_WEIGHTS_REVISION="main")
    write(folder.root / "weights", {FIRST: tiny_model(2)[FIRST]})
    assert f"weights/{FIRST} is missing or has changed" in folder.prepare(code=1)


# Kills the process at its Nth change to the disk.
KILL = """
import itertools, os, sys
count = itertools.count()
def hook(event, _):
    if event in ("os.rename", "os.link", "os.remove", "os.rmdir", "ctypes.dlsym") and next(count) == {}:
        os.kill(os.getpid(), 9)
sys.addaudithook(hook)
"""


def test_a_kill_at_any_step_leaves_the_old_weights_or_the_new(folder, other, source):
    folder.build(local=source).prepare()
    old = tiny_model() | {"config.json": b"mine"}
    write(folder.root / "model-dir", {"config.json": b"mine"})
    folder.build(local=write(source, tiny_model(2)))
    seen = []
    for step in range(0, 100, 3):
        shutil.rmtree(other.root, ignore_errors=True)
        shutil.copytree(folder.root, other.root)
        process = other.start(FIRST=KILL.format(step))
        process.communicate()
        if process.returncode != -signal.SIGKILL:
            break
        seen.append(other.contents(other.root / "model-dir"))
        assert seen[-1] in (old, tiny_model(2))
        other.prepare()
        assert other.served() == tiny_model(2)
        assert other.saved() == {"config.json": b"mine"}
        assert not (other.root / ".model-dir.new").exists()
    assert (seen[0], seen[-1]) == (old, tiny_model(2))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"pytorch_model.bin": b"x"}, "no safetensors weights"),
        ({FIRST: safetensors(["a"])}, "lacks 1 of its 2 shards"),
        ({"model.safetensors": b"version https://git-lfs.github.com/spec/v1\n"}, "git lfs pull"),
        ({"model.safetensors.index.json": b"[]"}, "is damaged"),
    ],
)
def test_a_folder_that_is_no_whole_model_is_refused(tmp_path, files, message):
    with pytest.raises(Failure, match=message):
        copy_local(write(tmp_path / "model", files), tmp_path / "weights")
    assert not (tmp_path / "weights").exists()


def test_a_models_own_code_and_templates_count_as_serving_files():
    needed = [
        "additional_chat_templates/tools.jinja",
        "model.safetensors",
        "modeling_x.py",
        "tokenizer.model",
        "utils.py",
    ]
    assert serving_files([*needed, "adapter_config.json", "original/config.json"], None, "here") == needed


@given(st.lists(st.sampled_from(["a", "..", ".", ""]), max_size=4))
def test_an_index_never_names_a_file_outside_the_folder(parts):
    name = "/".join([*parts, "x.safetensors"])
    index = f'{{"weight_map": {{"t": "{name}"}}}}'.encode()
    if set(parts) <= {"a"}:
        assert read_index(index, "here") == {"t": name}
    else:
        with pytest.raises(Failure):
            read_index(index, "here")


@given(length=st.integers(0, 400))
def test_a_shard_is_whole_only_at_its_exact_length(tmp_path_factory, length):
    data, path = safetensors(["a", "b"]), tmp_path_factory.getbasetemp() / "shard"
    for cut in (length, len(data)):
        path.write_bytes(data.ljust(400, b"\0")[:cut])
        assert tensor_names(path) == ({"a", "b"} if cut == len(data) else None)
