"""A server runs one version of its bundle, and a start never passes an edit over in silence."""

import pytest
from support.bundles import free_port, succeeds
from support.small import put
from support.stand_in import about, eventually

known = pytest.mark.xfail(reason="a known fault")


@known
def test_an_edit_of_the_bundles_spec_is_not_ignored(scene):
    scene.cpu_bundle("a", more="[serve]\nmax_model_len = 1024\n")
    scene.edit("a/bundle.toml", "1024", "4096")
    result = scene.run_sh("a", "--detach", "--port", "0")
    assert result.returncode
    assert "bundle.toml" in result.stderr
    assert "ttbundle build" in result.stderr


def test_a_server_keeps_its_version_through_a_rebuild(scene):
    scene.cards("p150a")
    paused, resume, port = scene / "paused", scene / "resume", free_port()
    pause = f"os.system('touch {paused}; until [ -e {resume} ]; do sleep .1; done')"
    scene.tt_bundle(f'[__import__("early").V, {pause}, __import__("late").V][::2]')

    def build(version):
        for name in ("early", "late"):
            put(scene / f"adapter/{name}.py", f"V = {version}")
        scene.must("build", "tt.toml")

    build(1)
    succeeds(scene.run_sh("tt", "--detach", "--no-wait", "--port", port))
    eventually(paused.exists)
    build(2)
    resume.touch()
    assert about(port)["model"]["loaded"] == "[1, 1]"
    assert "restart" in scene.run_sh("tt", "--status").stdout
