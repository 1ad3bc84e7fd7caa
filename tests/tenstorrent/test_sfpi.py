import functools
import http.server
import socket
import tarfile
import threading
import time
from pathlib import Path

import pytest
from support.cards import Cards, put
from support.plans import prepare_launch
from support.small import saved_in

from ttbundle.runtime.base import download
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.targets.tenstorrent import Tenstorrent
from ttbundle.runtime.targets.tenstorrent.sfpi import COMPILER, SOURCE
from ttbundle.runtime.targets.tenstorrent.sfpi_install import SfpiPart

ARCHIVE = "mirror/releases/download/7.89.0/sfpi_7.89.0_x86_64_debian.txz"


@pytest.fixture
def mirror(tmp_path):
    """A local server laid out like SFPI's releases."""
    put(tmp_path / "sfpi" / COMPILER, "#!/bin/sh\n").chmod(0o755)
    with tarfile.open(put(tmp_path / ARCHIVE, ""), "w:xz") as tar:
        tar.add(tmp_path / "sfpi", "sfpi")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "mirror")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def bundle(make_bundle, mirror, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    bundle = make_bundle()
    put(
        bundle.site_packages / "ttnn/tt_metal/sfpi-version",
        f"# sfpi release\nsfpi_repo='{mirror}'\nsfpi_version='7.89.0'\nsfpi_base=''\n"
        f"sfpi_x86_64_debian_txz_hash='{sha256_file(tmp_path / ARCHIVE)}'\n",
    )
    return bundle


def verdict(bundle, environ, *argv):
    launch, _ = prepare_launch(bundle, environ, argv)
    return [str(finding.failure) for finding in Tenstorrent().check(launch) if finding.failure]


@pytest.mark.parametrize(
    "source", ["", "{url}/releases/download/", "{file}", "{file.parent}", "{file.parent.parent}"]
)
def test_the_named_release_is_installed_from_any_source(bundle, environ, mirror, tmp_path, source):
    Cards(tmp_path / "host", "p300c").with_sfpi("7.88.0")
    Tenstorrent().after_install(
        bundle, environ | {SOURCE: source.format(url=mirror, file=tmp_path / ARCHIVE)}
    )
    plan = prepare_launch(bundle, environ)[1]
    used = plan.links[Path(plan.env["TT_METAL_RUNTIME_ROOT"], "runtime/sfpi")]
    assert used == bundle.root / "sfpi/7.89.0"
    assert (used / COMPILER).stat().st_mode & 0o100
    assert not verdict(bundle, environ)


def test_damage_is_named_and_repaired_and_nothing_of_the_users_is_lost(bundle, environ):
    theirs = put(bundle.root / "sfpi/my-build/g++", "mine")
    Tenstorrent().after_install(bundle, environ)
    for name in (COMPILER, "added"):
        put(bundle.root / "sfpi/7.89.0" / name, "mine")
    found = SfpiPart().check(bundle, environ, quick=False).differences
    assert {each.name: each.kind for each in found} == {COMPILER: "changed", "added": "extra"}
    SfpiPart().repair(bundle, environ, found)
    assert not SfpiPart().check(bundle, environ, quick=False).differences
    assert saved_in(bundle.root) == {f"sfpi/7.89.0/{name}": b"mine" for name in (COMPILER, "added")}
    assert theirs.exists()


def test_once_installed_it_is_not_fetched_again(bundle, environ, tmp_path, capsys):
    Tenstorrent().after_install(bundle, environ)
    capsys.readouterr()
    Tenstorrent().after_install(bundle, environ)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("trouble", ["silence", "trickle", "cut", "busy"])
def test_a_download_in_trouble_is_tried_again(bundle, environ, monkeypatch, trouble):
    def once(handler):
        monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "do_GET", usual)
        if trouble == "silence":
            handler.rfile.read(1)  # Until the client hangs up.
            return
        handler.send_response(503 if trouble == "busy" else 200)
        handler.send_header("Content-Length", "9999")
        handler.end_headers()
        while trouble == "trickle":
            handler.wfile.write(b"x")
            time.sleep(0.05)

    usual = http.server.SimpleHTTPRequestHandler.do_GET
    monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "do_GET", once)
    monkeypatch.setattr(download, "STALL_SECONDS", 0.5)
    Tenstorrent().after_install(bundle, environ)
    assert (bundle.root / "sfpi/7.89.0" / COMPILER).is_file()


def test_an_archive_with_another_hash_is_not_unpacked(bundle, environ, tmp_path, capsys):
    with (tmp_path / ARCHIVE).open("ab") as archive:
        archive.write(bytes(4))
    Tenstorrent().after_install(bundle, environ)
    assert "sha256" in capsys.readouterr().err
    assert [path.name for path in (bundle.root / "sfpi").iterdir()] == [".lock"]


@pytest.mark.parametrize("silent", [False, True])
def test_with_its_source_out_of_reach_only_real_chips_are_refused(
    bundle, environ, tmp_path, capsys, monkeypatch, silent
):
    Cards(tmp_path / "host", "p300c")
    monkeypatch.setattr(download, "STALL_SECONDS", 0.1)
    monkeypatch.setattr(download, "PAUSES", (0, 0))
    with socket.socket() as source:
        source.bind(("127.0.0.1", 0))
        if silent:
            source.listen()
        Tenstorrent().after_install(bundle, environ | {SOURCE: f"http://127.0.0.1:{source.getsockname()[1]}"})
    assert "SFPI 7.89.0 is not installed" in capsys.readouterr().err
    [refusal] = verdict(bundle, environ)
    assert SOURCE in refusal
    assert not verdict(bundle, environ, "--mock-mesh")


@pytest.mark.parametrize("version", ["7.89.0", "7.89.01", "7.89.0-rc1", "7.90.0"])
def test_only_an_exact_match_on_the_host_serves(bundle, environ, tmp_path, version):
    Cards(tmp_path / "host", "p300c").with_sfpi(version)
    refusals = verdict(bundle, environ)
    assert [f"the host's is {version}" in each for each in refusals] == [True] * (version != "7.89.0")


def test_an_sfpi_that_lacks_a_library_is_refused_before_the_boot(bundle, environ, tmp_path):
    Cards(tmp_path / "host", "p300c")
    complaint = "cc1plus: error while loading shared libraries: libisl.so.23: cannot open shared object file"
    put(bundle.root / "sfpi/7.89.0" / COMPILER, f"#!/bin/sh\necho '{complaint}' >&2; exit 1").chmod(0o755)
    [refusal] = verdict(bundle, environ)
    assert "libisl.so.23" in refusal
    assert "--repair" in refusal
