"""What `--simulator` plans and refuses. test_device_model.py runs it."""

import json
import sys
from pathlib import Path

import pytest
from support.cards import Cards, put
from support.plans import prepare_launch

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.files import make_private
from ttbundle.runtime.launch.options import parse_options
from ttbundle.runtime.targets.tenstorrent import Tenstorrent

SIMULATOR = ("--simulator", str(Path(sys.executable).resolve()))
TIMEOUT = "TT_METAL_OPERATION_TIMEOUT_SECONDS"
CACHES = ("TT_CACHE_PATH", "TTBUNDLE_KERNEL_CACHE")


def failures(launch):
    return {finding.subject: finding.failure for finding in Tenstorrent().check(launch) if finding.failure}


def test_the_library_gets_its_descriptors_beside_it_whatever_is_granted(make_bundle, environ):
    plan = prepare_launch(make_bundle(), environ | {"TT_VISIBLE_DEVICES": "7,9"}, SIMULATOR)[1]
    link = Path(plan.env["TT_METAL_SIMULATOR"])
    assert plan.links[link] == Path(SIMULATOR[1])
    assert link.with_name("soc_descriptor.yaml") in plan.links
    cluster = json.loads(plan.files[link.with_name("cluster_descriptor.yaml")])
    assert ",".join(cluster["chip_pci_bdfs"].values()) == plan.env["TT_VISIBLE_DEVICES"]


def test_card_mock_and_simulator_share_no_cache(cards, make_bundle, environ, tmp_path):
    bundle, shared = make_bundle(), environ | {"TT_CACHE_PATH": str(tmp_path / "shared")}
    envs = [prepare_launch(bundle, shared, argv)[1].env for argv in ((), ["--mock-mesh"], SIMULATOR)]
    assert len({env[name] for env in envs for name in CACHES}) == 6
    assert all(Path(envs[2][name]).is_relative_to(bundle.root / ".cache/simulator") for name in CACHES)


def test_only_a_card_has_a_device_timeout_and_changing_it_keeps_the_caches(cards, make_bundle, environ):
    bundle = make_bundle()
    usual, longer, simulated = (
        prepare_launch(bundle, environ, argv)[1].env for argv in ((), ["--env", f"{TIMEOUT}=900"], SIMULATOR)
    )
    assert (usual[TIMEOUT], longer[TIMEOUT], simulated.get(TIMEOUT)) == ("300", "900", None)
    assert [usual[name] for name in CACHES] == [longer[name] for name in CACHES]


def test_a_simulated_step_may_take_an_hour_unless_the_operator_says_otherwise(make_bundle, environ):
    launch = prepare_launch(make_bundle(), environ, SIMULATOR)[0]
    make_private(launch.private_dir)
    with Tenstorrent().claim(launch, print) as claim:
        assert claim.step_seconds == 3600
        assert parse_options(SIMULATOR, {}).hang_seconds(claim.step_seconds) == 36000
        assert parse_options(["--hang-timeout", "5"], {}).hang_seconds(claim.step_seconds) == 5


@pytest.mark.parametrize(
    "more", ["", 'profiles.wide.target.mesh = "P150x4"'], ids=["alone", "beside-a-wider"]
)
def test_its_caches_are_listed_and_pruned_like_a_cards(make_bundle, environ, more):
    bundle = make_bundle(more, launcher=True)
    for extra in ((), ("--env", "OLD=1")):
        launch = prepare_launch(bundle, environ, [*SIMULATOR, *extra])[0]
        make_private(launch.private_dir)
        with Tenstorrent().claim(launch, print):
            pass
    found = Tenstorrent().list_caches(prepare_launch(bundle, environ)[0], prune=True)
    assert sorted(cache.pruned for cache in found) == [False, False, True]
    assert all("(simulator)" in cache.about for cache in found)


def test_it_needs_a_library_and_the_real_sfpi_but_no_card(make_bundle, environ, tmp_path):
    bundle = make_bundle()
    assert list(failures(prepare_launch(bundle, environ, SIMULATOR)[0])) == ["SFPI"]
    Cards(tmp_path / "host").with_sfpi("7.89.0")
    assert failures(prepare_launch(bundle, environ, SIMULATOR)[0]) == {}
    for file in (tmp_path, tmp_path / "missing.so", put(tmp_path / "text.so", "text")):
        found = failures(prepare_launch(bundle, environ, ["--simulator", str(file)])[0])
        assert "is not a shared library" in found["simulator"].message


@pytest.mark.parametrize(
    ("argv", "mesh", "words"), [(["--mock-mesh"], "P150x2", "one of the two"), ([], "P150x4", "one or two")]
)
def test_what_it_cannot_simulate_is_refused(make_bundle, environ, argv, mesh, words):
    with pytest.raises(BadUsage, match=words):
        prepare_launch(make_bundle(), environ | {"MESH_DEVICE": mesh}, [*SIMULATOR, *argv])
