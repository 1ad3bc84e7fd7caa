import os
from dataclasses import replace
from pathlib import Path

import pytest
from support.bundles import ttbundle

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.ship.export.container import containerfile
from ttbundle.ship.export.kubernetes import Pods, manifests
from ttbundle.ship.export.systemd import unit


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--profile", "nope"], "Choose one of: default, sampling"),
        (["--port", "0"], "no client could find"),
        (["--port", "http"], "takes a number"),
        (["--detach"], "only serves"),
        (["--model", "other/model"], "does not take --model"),
        (["--api-key", "secret"], "set VLLM_API_KEY"),
        (["--env", "MY_TOKEN=secret"], "anyone may read"),
        (["--env", "WANDB_APIKEY=secret"], "anyone may read"),
        (["--env", "PROXY=http://me:secret@proxy"], "^--env PROXY would write"),
        (["--otlp-traces-endpoint=http://traces/?token=secret"], "^--otlp-traces-endpoint would write"),
        (["--max-num-seqs", "64"], "cannot work"),
        (["--host", "localhost"], "nothing outside a container"),
        (["--served-model-name", os.fsdecode(b"\xe9")], "not UTF-8"),
    ],
)
def test_what_could_never_serve_is_refused_at_export(qwen36, args, cause):
    with pytest.raises(BadUsage, match=cause):
        containerfile(qwen36, args, "base")


def test_a_name_or_size_cannot_add_a_line_to_the_file(qwen36):
    pods = Pods("image", 1, "1Gi", "1Gi", True)
    for make in (
        lambda: containerfile(qwen36, [], "base\nRUN true"),
        lambda: unit(qwen36, [], "daemon\nUser=root"),
        lambda: unit(qwen36, [], "daemon", Path("/srv/a\nb")),
        lambda: manifests(qwen36, [], replace(pods, image="a b")),
        lambda: manifests(qwen36, [], replace(pods, storage="200")),
    ):
        with pytest.raises(BadUsage):
            make()


def test_a_refusal_leaves_the_output_file_as_it_was(qwen36, tmp_path):
    (file := tmp_path / "Containerfile").write_text("mine")
    done = ttbundle("export", "container", qwen36.root, "--profile", "nope", "-o", file)
    assert (done.returncode, file.read_text()) == (2, "mine")
    assert "Traceback" not in done.stderr
