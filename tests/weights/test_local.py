import shutil
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.hub import safetensors, tiny_model
from support.small import copy_local

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.weights.checks import read_index, tensors_in
from ttbundle.runtime.weights.local import local_files
from ttbundle.runtime.weights.selection import serving_files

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
    write(source, {"optimizer.pt": b"x", "credentials.json": b"secret", "train.jsonl": b""})
    folder.build(local=source)
    assert not (folder.root / "weights" / FIRST).samefile(source / FIRST)
    shutil.rmtree(source)
    shutil.rmtree(folder.root / "venv")

    folder.prepare()

    assert folder.served() == tiny_model()
    assert not (folder.root / "model-dir" / FIRST).samefile(folder.root / "weights" / FIRST)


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
    assert folder.saved() == {"config.json": b"mine", FIRST: tiny_model()[FIRST]}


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
    shutil.rmtree(folder.root / ".saved")  # It has the weights that this build replaced.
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
        assert not list(other.root.glob("*scratch*"))
    assert (seen[0], seen[-1]) == (old, tiny_model(2))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"pytorch_model.bin": b"x"}, "no safetensors weights"),
        ({FIRST: safetensors(["a"])}, "lacks 1 of its 2 shards"),
        ({"model.safetensors": b"version https://git-lfs.github.com/spec/v1\n"}, "git lfs pull"),
        ({"model.safetensors.index.json": b"[]"}, "is damaged"),
        (tiny_model() | {"config.json": b"[" + b"[]," * 1_100_000 + b"0]"}, "more values than the limit"),
        (tiny_model() | {"modules.json": b'[{"path": "2_Dense", "type": "x.Dense"}]'}, "lacks the layer"),
        (tiny_model() | {"config.json": b'{"token": "hf_' + b"A" * 34 + b'"}'}, "contains a token"),
    ],
)
def test_a_folder_that_is_no_whole_model_is_refused(tmp_path, files, message):
    with pytest.raises(Failure, match=message):
        copy_local(write(tmp_path / "model", files), tmp_path / "weights")
    assert not (tmp_path / "weights").exists()


def test_only_files_that_are_known_to_be_unneeded_are_left_out():
    needed = """
        model.safetensors joint_head.safetensors LICENSE README.md tokenizer.model
        custom_st.py sparse_linear.pt
        additional_chat_templates/tools.jinja 2_Dense/pytorch_model.bin 3_Dense/model.safetensors
        adapters/retrieval/adapter_model.safetensors speech_tokenizer/vocab.json never-heard.of
    """.split()  # noqa: SIM905
    unneeded = """
        pytorch_model.bin pytorch_model.bin.index.json 3_Dense/pytorch_model.bin model.fp16.safetensors
        consolidated.safetensors adapter_model.safetensors original/config.json onnx/model.onnx tf_model.h5
        model.Q4.gguf optimizer.pt rng_state_0.pth checkpoint-50/model.safetensors .git/config .env hf_token
        deploy.pem config.json~
    """.split()  # noqa: SIM905
    assert serving_files([*needed, *unneeded], None, "here") == sorted(needed)


def test_mistrals_own_format_is_taken_where_vllm_would_load_it():
    alone = ["consolidated.safetensors", "params.json", "tekken.json"]
    for names in (alone, [*alone, "config.json", "model.safetensors"]):
        assert serving_files(names, None, "here") == sorted(names)


def test_linked_folders_are_followed_but_not_loops_or_a_bundle_inside_the_model(source, tmp_path):
    (source / "1_Pooling").symlink_to(write(tmp_path / "pooling", {"config.json": b"{}"}))
    (source / "up").symlink_to(tmp_path)
    (tmp_path / "pooling/back").symlink_to(source)
    write(write(source / "bundle", {"run.sh": b""}) / ".ttbundle", {})
    assert local_files(source) == sorted([*tiny_model(), "1_Pooling/config.json"])


def test_a_new_readme_is_copied_and_keeps_the_tensor_cache(folder, source):
    folder.build(local=source).prepare()
    before = folder.locate().weights_id
    folder.build(local=write(source, {"README.md": b"new"})).prepare()
    assert (folder.served()["README.md"], folder.locate().weights_id) == (b"new", before)


@given(parts=st.lists(st.sampled_from(["a", "..", ".", ""]), max_size=4))
def test_an_index_never_names_a_file_outside_the_folder(tmp_path_factory, parts):
    name, index = "/".join([*parts, "x.safetensors"]), tmp_path_factory.getbasetemp()
    (index / "model.safetensors.index.json").write_text(f'{{"weight_map": {{"t": "{name}"}}}}')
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
        found = tensors_in(path)
        assert (found and set(found)) == ({"a", "b"} if cut == len(data) else None)
