"""The catalog's launch plans change only on purpose. TTBUNDLE_TEST_RECORD=1 records them again."""

import json
import os
import re
from pathlib import Path

import pytest
from support.bundles import succeeds

from ttbundle.runtime.bundle import open_bundle
from ttbundle.spec.catalog import catalog


@pytest.mark.parametrize("name", catalog())
def test_the_plan_is_the_recorded_one(scene, name):
    scene.must("build", name)
    scene.env |= {"HF_HOME": "", "LANG": "C.UTF-8", "TTBUNDLE_HOST_ROOT": str(scene / "no-cards")}
    plans = {}
    for profile in open_bundle(scene / name, {}).plan.profiles:
        printed = scene.run_sh(
            name, "--print-json", "--profile", profile, HF_HOME="", TTBUNDLE_HOST_ROOT="/-"
        )
        text = succeeds(printed).stdout.replace(str(scene / name), "<bundle>")
        text = re.sub(rf"{scene.env['TTBUNDLE_RUNTIME_DIR']}/ttbundle-\d+", "<private>", text)
        plans[profile] = json.loads(re.sub(r"(?<=[/-])[0-9a-f]{8,16}\b", "<key>", text))
    recorded = Path(__file__).with_name("plans") / f"{name}.json"
    if os.environ.get("TTBUNDLE_TEST_RECORD"):
        recorded.write_text(json.dumps(plans, indent=2, sort_keys=True) + "\n")
    assert plans == json.loads(recorded.read_text())
