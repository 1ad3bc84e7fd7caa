"""A download outlasts ordinary trouble, and names what it could not outlast."""

import os
import socket
import threading
import time

import hf_xet
import pytest
from huggingface_hub import constants, hf_api
from hypothesis import given
from hypothesis import strategies as st
from support.hub import LocalHub, safetensors

from ttbundle.runtime.base.errors import NeedsNetwork
from ttbundle.runtime.base.hub import HubFile, HubRef, split_hub, transfers
from ttbundle.runtime.base.hub.client import find_file, list_files, resolve_commit
from ttbundle.runtime.base.hub.transfers import fetch_all

SHARD, DATA = "model.safetensors", safetensors(["a"], length=400_000)


def point_at(monkeypatch, url):
    for owner, name, value in (
        (constants, "ENDPOINT", url),
        (constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"),
        (constants, "HF_HUB_OFFLINE", False),
        (constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True),
        (hf_api.api, "endpoint", url),
    ):
        monkeypatch.setattr(owner, name, value)


@pytest.fixture
def hub(monkeypatch):
    with LocalHub() as server:
        point_at(monkeypatch, server.url)
        server.ref = HubRef("org/model", server.add("org/model", {SHARD: DATA}))
        yield server


def downloaded(hub, folder):
    transfers.fetch(hub.ref, find_file(hub.ref, SHARD), folder / SHARD)
    assert [path.name for path in folder.iterdir()] == [SHARD]
    return (folder / SHARD).read_bytes()


@pytest.mark.parametrize(("where", "status"), [("info", 429), ("tree", 503), (SHARD, 429), (SHARD, 503)])
def test_a_busy_hub_is_given_the_time_that_it_asks_for(hub, tmp_path, where, status):
    hub.faults[where], began = [status], time.monotonic()
    assert downloaded(hub, tmp_path) == DATA
    assert time.monotonic() - began >= 2


def test_an_outage_of_four_seconds_is_waited_out(monkeypatch):
    server = LocalHub()
    commit = server.add("org/model", {})
    point_at(monkeypatch, server.url)
    server.socket.close()
    server.socket = socket.socket()
    server.server_bind()  # Until it listens, connections are refused.
    threading.Timer(4, lambda: (server.server_activate(), server.__enter__())).start()
    try:
        assert resolve_commit(HubRef("org/model", "main")) == commit
    finally:
        server.__exit__()


def test_a_connection_that_slows_to_a_trickle_is_replaced(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.25)
    hub.faults[SHARD] = ["trickle"]
    assert downloaded(hub, tmp_path) == DATA
    assert len(hub.downloads) == 2


def test_a_blocked_file_host_is_named_in_place_of_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub.file_host, hub.faults[SHARD] = f"http://127.0.0.1:{closed.getsockname()[1]}", ["blocked"] * 99
        with pytest.raises(NeedsNetwork, match=f"at {hub.file_host}: "):
            downloaded(hub, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_shard_too_large_for_http_comes_through_xet(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    monkeypatch.setattr(constants, "MAX_HTTP_DOWNLOAD_SIZE", len(DATA) - 1)  # 50 GB, scaled down.
    hub.xet_store = f"local://{tmp_path}/store"
    with hf_xet.XetSession().new_upload_commit(endpoint=hub.xet_store) as commit:
        upload = commit.start_upload_bytes(DATA)
    hub.xet[SHARD] = upload.result().xet_info.hash
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    with pytest.raises(NeedsNetwork, match="only through Xet"):
        downloaded(hub, tmp_path / "out")

    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)

    assert downloaded(hub, tmp_path / "out") == DATA
    assert hub.downloads == []


def test_a_shard_is_hashed_as_it_arrives_and_not_read_again(hub, tmp_path, monkeypatch):
    monkeypatch.delattr(HubFile, "check")
    hub.faults[SHARD] = ["cut"]  # The pause before it resumes is long enough to find the growing file.
    assert downloaded(hub, tmp_path) == DATA


def test_what_overwrites_the_hashed_part_of_a_shard_is_checked_too(hub, tmp_path):
    hub.faults[SHARD] = ["cut", "corrupt-start"]
    assert downloaded(hub, tmp_path) == DATA
    assert len(hub.downloads) == 3


def test_shards_download_side_by_side(hub, tmp_path):
    files = {f"{n}.safetensors": os.urandom(100) for n in range(16)}
    ref = HubRef("org/many", hub.add("org/many", files))
    hub.faults = {name: ["stall"] for name in files}
    wanted = {tmp_path / file.path: (ref, file) for file in list_files(ref)}
    fetching = threading.Thread(target=fetch_all, args=(wanted,))
    fetching.start()
    deadline = time.monotonic() + 20
    while len(hub.downloads) < len(files) and time.monotonic() < deadline:
        time.sleep(0.01)
    at_once = len(hub.downloads)
    hub.release.set()
    fetching.join()
    assert at_once == len(files)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files


@given(
    st.sampled_from(
        ["{}@{}{}", "hf://{}@{}{}", "https://huggingface.co/{}/tree/{}{}?x=1", "hf.co/{}/blob/{}{}"]
    ),
    st.from_regex(r"[a-z0-9]{1,8}/[A-Za-z][\w.-]{0,8}", fullmatch=True).filter(str.isascii),
    st.sampled_from(["main", "refs/pr/3", "v1.0+x", "a" * 40]),
    st.sampled_from(["", "/wheels", "/a b/c.whl"]),
)
def test_every_spelling_of_an_address_gives_the_same_parts(form, repo, revision, path):
    assert split_hub(form.format(repo, revision, path)) == (repo, revision, path)
