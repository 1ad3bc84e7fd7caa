import re
from dataclasses import replace

import kubernetes_validate
import pytest
import yaml
from hypothesis import given, settings
from support.bundles import succeeds, ttbundle
from support.words import arguments

from ttbundle.runtime.engine.command import stop_seconds
from ttbundle.runtime.targets.tenstorrent.mesh import BLACKHOLE, MESHES, WORMHOLE
from ttbundle.ship.export.kubernetes import Pods, manifests

PODS = Pods("registry.example:5000/team/model:1", 1, "200Gi", "8Gi", True)


def objects(text):
    return {each["kind"]: each for each in yaml.load_all(text, yaml.CSafeLoader)}


def exported(bundle, *args, **pods):
    return objects(manifests(bundle, args, replace(PODS, **pods)).text)


def pod_of(found):
    pod = found["StatefulSet"]["spec"]["template"]["spec"]
    return pod, pod["containers"][0]


def cards_in(found):
    (request,) = found["ResourceClaimTemplate"]["spec"]["spec"]["devices"]["requests"]
    return {
        re.search(r'boardName == "(.*)"', each["selectors"][0]["cel"]["expression"])[1]: each["count"]
        for each in request.get("firstAvailable") or [request["exactly"]]
    }


def test_the_manifests_pass_the_strict_schemas(qwen36, tiny, gpus, on_mesh):
    text = succeeds(
        ttbundle("export", "kubernetes", qwen36.root, "--image", "a/b:1", "--replicas", "3")
    ).stdout
    assert list(objects(text)) == ["ResourceClaimTemplate", "StatefulSet", "Service"]
    others = [exported(tiny)["StatefulSet"], exported(on_mesh("P300", BLACKHOLE))["ResourceClaimTemplate"]]
    for each in (*objects(text).values(), *exported(gpus).values(), *others):
        assert kubernetes_validate.validate(each, "1.34", strict=True) == "1.34"


@pytest.mark.parametrize(
    ("mesh", "arch", "cards", "hugepages"),
    [
        ("P150x2", BLACKHOLE, {"p300": 2, "p150": 2}, 2),
        ("P150", BLACKHOLE, {"p150": 1, "p300": 1}, 1),
        ("P300x2", BLACKHOLE, {"p300": 4}, 4),
        ("N300", WORMHOLE, {"n300": 1}, 2),
        ("T3K", WORMHOLE, {"n300": 4}, 8),
        ("TG", WORMHOLE, {"galaxy-wormhole": 32}, 32),
        ("(2, 4)", WORMHOLE, {"n300": 4}, 8),
        ("(1, 3)", BLACKHOLE, {"p300": 4, "p150": 3}, 4),
    ],
)
def test_a_mesh_claims_whole_boards_and_a_hugepage_for_each_chip(on_mesh, mesh, arch, cards, hugepages):
    found = exported(on_mesh(mesh, arch))
    assert cards_in(found) == cards
    assert pod_of(found)[1]["resources"]["limits"] == {"hugepages-1Gi": f"{hugepages}Gi"}


def test_every_named_mesh_has_a_card(on_mesh):
    assert all(cards_in(exported(on_mesh(mesh.name, mesh.arch))) for mesh in MESHES)


def test_the_two_chips_of_a_p300_come_from_one_board(qwen36):
    devices = exported(qwen36)["ResourceClaimTemplate"]["spec"]["spec"]["devices"]
    assert devices["constraints"] == [
        {"requests": ["chips/p300"], "matchAttribute": "tenstorrent.com/trayID"}
    ]


def test_each_replica_has_its_own_cards_and_state_behind_one_service(qwen36):
    found = exported(qwen36, "--profile", "sampling", "--port", "9000", replicas=3, hugepages=False)
    replicas, service, (pod, server) = found["StatefulSet"]["spec"], found["Service"]["spec"], pod_of(found)
    assert replicas["replicas"] == 3
    (volume,), (claim,) = replicas["volumeClaimTemplates"], pod["resourceClaims"]
    assert {"name": volume["metadata"]["name"], "mountPath": "/state"} in server["volumeMounts"]
    assert claim["resourceClaimTemplateName"] == found["ResourceClaimTemplate"]["metadata"]["name"]
    assert server["resources"] == {"requests": {"memory": "8Gi"}, "claims": [{"name": claim["name"]}]}
    assert service["selector"] == replicas["template"]["metadata"]["labels"]
    assert service["selector"] != exported(qwen36)["Service"]["spec"]["selector"]
    assert server["ports"] == [{"name": service["ports"][0]["targetPort"], "containerPort": 9000}]
    assert pod["terminationGracePeriodSeconds"] > stop_seconds([])
    assert server["startupProbe"]["periodSeconds"] * server["startupProbe"]["failureThreshold"] > 60 * 60


def test_the_probes_and_the_grace_period_follow_the_launchers_own_limits(qwen36):
    pod, server = pod_of(exported(qwen36, "--hang-timeout", "900", "--shutdown-timeout", "300"))
    assert server["livenessProbe"]["periodSeconds"] * server["livenessProbe"]["failureThreshold"] >= 900
    assert pod["terminationGracePeriodSeconds"] > 350
    assert "livenessProbe" not in pod_of(exported(qwen36, "--restart-on-failure"))[1]


def test_a_pod_does_not_start_without_its_key(qwen36):
    def required(*args):
        env = pod_of(exported(qwen36, *args))[1]["env"]
        return [each["name"] for each in env if not each["valueFrom"]["secretKeyRef"]["optional"]]

    assert required() == ["VLLM_API_KEY"]
    assert required("--no-auth") == []


def test_a_cpu_pod_gets_its_local_weights_read_only_and_nothing_of_the_host(tiny):
    text, notes = manifests(tiny, [], PODS)
    pod, server = pod_of(objects(text))
    assert "ResourceClaimTemplate" not in text
    assert "hostIPC" not in pod
    assert {"name": "weights", "mountPath": "/opt/bundle/weights"} in server["volumeMounts"]
    assert pod["volumes"][-1]["persistentVolumeClaim"] == {"claimName": "tiny-weights", "readOnly": True}
    assert "tiny-weights" in notes[-1]


@pytest.mark.parametrize("name", ["Qwen3.8_27B", "7b", "y", "a" * 42 + "." + "b" * 21])
def test_any_bundles_name_becomes_a_name_that_kubernetes_takes(tiny, name):
    text = manifests(replace(tiny, plan=replace(tiny.plan, name=name)), [], PODS).text
    assert re.fullmatch(r"[a-z]([a-z0-9-]{0,50}[a-z0-9])?", objects(text)["Service"]["metadata"]["name"])
    assert "name: y\n" not in text, "Kubernetes reads a bare y as true"


@settings(max_examples=30)
@given(args=arguments)
def test_arguments_survive_yaml_and_the_kubelets_variables(tiny, args):
    command = pod_of(exported(tiny, *args))[1]["command"]
    expanded = [re.sub(r"\$\$|\$\(.*?\)", lambda m: "$" if m[0] == "$$" else "", word) for word in command]
    assert expanded[3:] == args
