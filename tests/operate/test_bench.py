from types import SimpleNamespace

from support.bundles import clean_env

from ttbundle.runtime.base.hub import HubRef
from ttbundle.runtime.bundle.plan import Weights
from ttbundle.runtime.targets import target_for
from ttbundle.runtime.targets.interface import Load, Speed


def test_the_targets_are_tenstorrents_own_for_that_model_and_mesh():
    def targets(weights, mesh):
        launch = SimpleNamespace(
            bundle=SimpleNamespace(plan=SimpleNamespace(weights=weights)), environ=clean_env()
        )
        return target_for("tenstorrent").published_speeds(launch, mesh)

    llama = Weights(HubRef("meta-llama/Llama-3.1-8B-Instruct", "a" * 40))
    assert targets(llama, "N150") == {Load(1, 128, 128): Speed(51, 21)}
    assert targets(Weights(None, model_name="Llama-3.1-8B-Instruct"), "N150") == targets(llama, "N150")
    assert targets(llama, "N300") not in ({}, targets(llama, "N150"))
    assert targets(llama, "P150x2") == targets(Weights(None), "N150") == {}
