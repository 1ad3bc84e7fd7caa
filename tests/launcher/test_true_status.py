"""The status is true, and a stop stops."""

import os
import subprocess
from contextlib import suppress

from support.stand_in import eventually


def test_two_bundles_that_share_a_state_see_only_their_own_servers(scene):
    scene.env["TTBUNDLE_STATE_DIR"] = str(scene / "state")
    scene.cpu_bundle("a")
    scene.cpu_bundle("b", fill=2)
    scene.serve("b")
    assert scene.ttbundle("status", "a").returncode == 1
    scene.ttbundle("stop", "a")
    scene.must("status", "b")


def test_a_server_whose_output_nobody_reads_can_be_stopped(scene):
    bundle, (reader, writer) = scene.cpu_bundle("a"), os.pipe()
    command = [bundle / "run.sh", "--port", "0"]
    with subprocess.Popen(command, env=scene.env, stdout=writer, stderr=writer) as server:
        try:
            eventually(lambda: scene.run_sh("a", "--status").returncode == 0)
            filler = os.open(f"/proc/self/fd/{writer}", os.O_WRONLY | os.O_NONBLOCK)
            with suppress(BlockingIOError):
                while os.write(filler, b"x"):
                    pass
            assert scene.run("timeout", "20", bundle / "run.sh", "--stop", "--force").returncode == 0
        finally:
            os.close(reader)
            server.terminate()
