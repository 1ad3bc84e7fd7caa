import sys
from types import SimpleNamespace

from support.bundles import clean_env
from support.terminal import on_terminal, screen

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


def test_the_figures_and_their_targets_fit_a_terminal():
    spread = dict.fromkeys(("mean", "p50", "p90", "p99"), 123456.78)
    result = {"users": 32, "requests": 128, "input_tokens": 128, "output_tokens": 64, "latency_ms": spread}
    result |= {"first_token_ms": spread, "tokens_per_second_per_user": spread, "tokens_per_second": 640}
    result |= {"requests_per_second": 10, "target": Speed(51, 21)._asdict()}
    code = f"from ttbundle.operate.bench import print_results; print_results([{result}])"
    figures = "123456.8  " * 4
    assert screen(on_terminal(sys.executable, "-c", code)) == [
        "32 users, 128 requests, 128 tokens in, 64 tokens out",
        "                         MEAN      P50       P90       P99       TARGET",
        f"time to first token, ms  {figures}51.0",
        f"tokens/s per user        {figures}21.0",
        f"whole request, ms        {figures}".rstrip(),
        "In all: 10.00 requests/s, 640.0 tokens/s",
        "",
    ]
