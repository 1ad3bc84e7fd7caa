import json
import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.bundles import free_port, succeeds
from support.scripted import Script

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.bundle import PLAN
from ttbundle.runtime.supervise.status import all_statuses
from ttbundle.smoke.agreement import PROMPTS, TOKENS, Continuation, compare, matches

GOOD = {"name": "good", "prompt": "hello", "expect": "hello"}


def generator(script, most=TOKENS):
    def generate(prompts, count):
        answers = [script.tokens(prompt, min(count, most)) for prompt in prompts]
        return [Continuation(each["prompt_token_ids"], each["token_ids"]) for each in answers]

    return generate


@settings(max_examples=15)
@given(st.integers(0, 30), st.integers(1, TOKENS), st.integers(1, TOKENS))
def test_each_token_is_compared_given_the_references_own_prefix(drift, ours, theirs):
    reference, subject = generator(Script(), theirs)(PROMPTS, TOKENS), Script(drift=drift)
    one_by_one = [
        [
            subject.tokens([*prompt, *tokens[:at]], 1)["token_ids"] == [token]
            for at, token in enumerate(tokens)
        ]
        for prompt, tokens in reference
    ]
    assert matches(reference, generator(subject, ours)) == one_by_one


def test_a_server_that_writes_nothing_agrees_with_nothing():
    whole, mute = generator(Script()), generator(Script(), 0)
    assert compare(whole(PROMPTS, TOKENS), mute, 0.9, "other").figures["agreement"] == 0
    assert compare(mute(PROMPTS, TOKENS), mute, 0.9, "other").state == "failed"


def test_another_tokenizer_is_named_as_the_cause():
    reference = [each._replace(prompt=[1, *each.prompt]) for each in generator(Script())(PROMPTS, TOKENS)]
    with pytest.raises(Failure, match="different tokenizers"):
        matches(reference, generator(Script()))


def test_drift_passes_and_other_weights_fail(site, serve):
    site.entries(GOOD)
    against = ("--against", serve(name="any id").url)
    drifting = serve(drift=20).url
    assert site.smoke("--url", drifting, *against) == 0
    assert 0.9 < site.run["figures"]["agreement"] < 1
    assert site.smoke("--url", drifting, *against, "--min-agreement", 1) == 1
    assert site.smoke("--url", serve(seed=1).url, *against) == 1
    assert site.states == {"good": "passed", "_speed": "passed", "_against": "failed"}
    assert "90.0% must" in site.found["_against"]["detail"]


def test_the_key_is_not_sent_to_the_other_server_unless_it_is_given_for_it(site, serve):
    site.entries(GOOD)
    ours, theirs = serve(key="ours"), serve(key="theirs")
    args = ("--url", ours.url, "--against", theirs.url)
    assert site.smoke(*args, VLLM_API_KEY="ours") == 1
    assert theirs.seen == [None] and "TTBUNDLE_AGAINST_KEY" in site.run["error"]
    assert site.smoke(*args, VLLM_API_KEY="ours", TTBUNDLE_AGAINST_KEY="theirs") == 0
    assert set(ours.seen) == {"Bearer ours"}


def test_a_reference_that_fails_ends_the_run_at_once(site):
    site.entries(GOOD)
    assert site.smoke("--against", f"127.0.0.1:{free_port()}") == 1
    assert site.run["error"].startswith("the reference failed") and site.markers == ["FAILED"]
    assert site.servers == []


def test_the_reference_gets_the_mock_mesh_only_if_it_takes_it(scene):
    scene.env["TTBUNDLE_HOST_ROOT"] = str(scene / "no-cards")
    shutil.copytree(scene.tt_bundle(), scene / "copy")
    for other in (scene / "copy", scene.cpu_bundle("cpu")):
        # The stand-in lists no models, so each run ends once its reference is ready.
        said = scene.ttbundle("smoke", "tt", "--against", other, "--", "--mock-mesh").stderr
        assert [bool(status.seconds_to_ready) for status in all_statuses(other)] == [True], said


def test_a_server_is_never_compared_with_itself(site, serve):
    site.entries(GOOD)
    url = serve().url
    assert site.smoke("--url", url, "--against", url.replace("127.0.0.1", "localhost") + "/v1") == 1
    assert "agree with itself" in site.found["_against"]["detail"]
    assert site.smoke("--against", site.bundle) == 2


def test_two_bundles_never_run_at_once(site, other):
    site.entries(GOOD)
    assert site.smoke("--against", other.bundle) == 0
    (first,), (second,) = other.servers, site.servers
    assert first.state == second.state == "stopped" and first.changed_at <= second.started_at


def test_a_shared_state_does_not_make_the_running_server_its_own_reference(site, other):
    site.entries(GOOD)
    other.script(seed=1)
    state = {"TTBUNDLE_STATE_DIR": str(site.bundle)}
    site.ttbundle("serve", "--detach", "--no-wait", "--port", 0, **state)
    assert site.smoke("--against", other.bundle, **state) == 1
    assert site.run["figures"]["agreement"] < 0.1


def test_the_reference_may_be_a_name_that_ps_shows(site, other, tmp_path):
    site.entries(GOOD)
    name, state = f"m{os.urandom(5).hex()}", {"TTBUNDLE_STATE_DIR": str(tmp_path / "state")}
    plan = json.loads((other.bundle / PLAN).read_text())
    (other.bundle / PLAN).write_text(json.dumps(plan | {"name": name}))
    other.script(name=name)
    succeeds(other.ttbundle("serve", "--detach", "--no-wait", "--port", 0, **state))
    try:
        assert site.smoke("--against", name) == 0
        assert f"agree with {name}" in site.found["_against"]["detail"] and other.servers == []
        assert site.run["figures"]["agreement"] == 1
    finally:
        other.ttbundle("stop", "--force", **state)


def test_a_model_that_generates_nothing_is_told_that_it_cannot_be_compared(site, serve):
    ranker = serve(only={"/rerank": {"results": []}})
    assert site.smoke("--url", ranker.url, "--against", serve().url) == 1
    assert "reranking has no tokens to compare" in site.found["_against"]["detail"]
