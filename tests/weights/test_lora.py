"""[lora]: adapters are pinned, fetched, verified and shipped as weights are."""

import json
import shutil
from pathlib import Path

import pytest
from support.bundles import succeeds
from support.hub import safetensors
from support.scene import COMMIT, MADE_UP_TOKEN

from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.weights import locate
from ttbundle.spec.load import load_spec
from ttbundle.spec.problems import InvalidSpec

TENSORS = "adapter_model.safetensors"
BASE = f'repo = "org/model"\nrevision = "{COMMIT}"'


def adapter(fill=1, **config):
    return {
        "adapter_config.json": json.dumps({"peft_type": "LORA", "r": 4} | config).encode(),
        TENSORS: safetensors(["q_proj.lora_A.weight"], fill, 64),
        "optimizer.pt": b"state",
        "train.py": MADE_UP_TOKEN.encode(),
    }


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def served(scene, bundle):
    """Return the tensors that vLLM is given for each adapter, and the rank that it sets aside."""
    argv = json.loads(succeeds(scene.run_sh(bundle, "--print-json")).stdout)["argv"]
    modules = map(json.loads, argv[argv.index("--lora-modules") + 1 : argv.index("--max-loras")])
    tensors = {each["name"]: Path(each["path"], TENSORS).read_bytes() for each in modules}
    return tensors, argv[argv.index("--max-lora-rank") + 1]


def test_adapters_are_pinned_and_travel_with_no_network(scene):
    scene.hub.add("org/sql", adapter(2, rank_pattern={"q_proj": 20}))
    write(scene / "runs/mine", adapter(3))
    scene.cpu_bundle("a", BASE, '[lora]\nsql = "org/sql"\nmine = "runs/mine"')
    scene.hub.add("org/sql", adapter(4))
    succeeds(scene.prepare("a"))
    assert "is up to date" in scene.must("build", "a").stdout
    scene.must("pack", "a", "--weights", "-o", "a.tar.zst")
    assert not scene.holding("a", MADE_UP_TOKEN.encode())

    for name in ("a", "runs", "hf"):
        shutil.rmtree(scene / name, ignore_errors=name == "hf")
    scene.env["HF_HUB_OFFLINE"] = "1"
    scene.must("unpack", "a.tar.zst", "-o", "b, c")
    succeeds(scene.prepare("b, c"))
    assert served(scene, "b, c") == ({"sql": adapter(2)[TENSORS], "mine": adapter(3)[TENSORS]}, "32")
    scene.must("verify", "b, c")


def test_a_damaged_adapter_is_refused_and_repaired(scene):
    write(scene / "mine", adapter())
    scene.cpu_bundle("a", BASE, '[lora]\nmine = "./mine"')
    succeeds(scene.prepare("a"))
    (tensors,) = (scene / "a").glob(f"lora-dir-*/{TENSORS}")
    tensors.write_bytes(adapter(2)[TENSORS])
    assert "may be damaged" in scene.prepare("a").stderr
    assert scene.ttbundle("verify", "a").returncode == 1
    scene.must("verify", "a", "--repair")
    assert tensors.read_bytes() == adapter()[TENSORS]


def test_a_retrained_adapter_is_served_anew_and_the_old_one_stays_saved_and_private(scene):
    def weights_id():
        bundle = open_bundle(scene / "a", {})
        return locate(bundle, bundle.plan.profile("default"), {}).weights_id

    write(scene / "mine", adapter(1))
    (scene / "mine").chmod(0o700)
    scene.cpu_bundle("a", BASE, '[lora]\nmine = "./mine"')
    before = weights_id()
    write(scene / "mine", adapter(2))
    assert "has changed since" in scene.ttbundle("serve", "./a").stderr
    scene.must("build", "a.toml")
    succeeds(scene.prepare("a"))
    assert served(scene, "a")[0] == {"mine": adapter(2)[TENSORS]} and weights_id() != before
    copies = scene.holding("a/.saved", adapter(1)[TENSORS]) + scene.holding("a", adapter(2)[TENSORS])
    assert [path.stat().st_mode & 0o777 for path in copies] == [0o600] * 3
    assert "a push publishes no weights" in scene.ttbundle("push", "a", "org/a").stderr


@pytest.mark.parametrize(
    ("spec", "files", "problem"),
    [
        (
            'extends = "smollm2-tt"\nlora.x = "org/x"',
            {},
            "on the target tenstorrent; merge .*merge_and_unload",
        ),
        ('extends = "smollm2"\nlora.smollm2 = "org/x"', {}, "id of the model itself"),
        ('extends = "smollm2"\nlora.x = "gone"', {}, "lora.x .*No such file"),
        ('extends = "smollm2"\nlora.x = "m"', {"adapter_config.json": b"{}"}, f"has no {TENSORS}"),
        ('extends = "smollm2"\nlora.x = "m"', adapter() | {TENSORS: b"cut"}, "not a whole safetensors"),
        ('extends = "smollm2"\nlora.x = "m"', adapter(use_dora=True), "not a plain LoRA(?s:.*)merge"),
        ('extends = "smollm2"\nlora.x = "m"', adapter(r="8"), "not a plain LoRA"),
        ('extends = "smollm2"\nlora."../x" = "m"', adapter(), "letters and digits"),
    ],
)
def test_an_adapter_that_cannot_be_served_is_refused_by_check(tmp_path, spec, files, problem):
    write(tmp_path / "m", files)
    (tmp_path / "a.toml").write_text(spec)
    with pytest.raises(InvalidSpec, match=problem):
        load_spec(str(tmp_path / "a.toml"))
