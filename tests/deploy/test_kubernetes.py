import copy
import json
import os
import subprocess
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import jsonschema
import kubernetes_validate
import pytest
import yaml

from tests.deploy.files import ROOT, SECRETS, compose_config, pins

pytestmark = pytest.mark.needs_program("kustomize")

KUBERNETES = "1.34"
RAY_JOB = yaml.safe_load((ROOT / "k8s/examples/rayjob.yaml").read_text())


@cache
def build(overlay):
    text = subprocess.check_output(["kustomize", "build", ROOT / "k8s/overlays" / overlay], text=True)
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(text)}


@pytest.fixture(params=sorted(path.name for path in (ROOT / "k8s/overlays").iterdir()))
def built(request):
    return copy.deepcopy(build(request.param))


def pods(built):
    """Each pod's labels and spec, by a short name. KubeRay gives its pods their labels."""
    found = {
        name: (item["spec"]["template"]["metadata"]["labels"], item["spec"]["template"]["spec"])
        for (kind, name), item in built.items()
        if kind in ("Deployment", "StatefulSet")
    }
    ray = built["RayCluster", "paceline"]["spec"]
    for role, group in (("head", ray["headGroupSpec"]), ("worker", *ray["workerGroupSpecs"])):
        found[role] = {"ray.io/cluster": "paceline", "ray.io/node-type": role}, group["template"]["spec"]
    return found


def validate_ray(item):
    if not (folder := os.environ.get("PACELINE_KUBERAY_SCHEMAS")):
        pytest.skip("needs KubeRay's raycluster.json and rayjob.json in the folder PACELINE_KUBERAY_SCHEMAS")
    assert item["apiVersion"] == "ray.io/v1"
    jsonschema.Draft7Validator(json.loads(Path(folder, f"{item['kind'].lower()}.json").read_text())).validate(item)


def test_overlay_meets_the_strict_kubernetes_schemas_which_refuse_an_unknown_field(built):
    for (kind, _), item in built.items():
        if kind != "RayCluster":
            kubernetes_validate.validate(item, KUBERNETES, strict=True)
    pods(built)["api"][1]["containers"][0]["readynessProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError, match="readynessProbe"):
        kubernetes_validate.validate(built["Deployment", "api"], KUBERNETES, strict=True)


def test_ray_cluster_meets_kuberays_schema_which_refuses_an_unknown_field(built):
    validate_ray(built["RayCluster", "paceline"])
    pods(built)["worker"][1]["containers"][0]["readynessProbe"] = {}
    with pytest.raises(jsonschema.ValidationError, match="readynessProbe"):
        validate_ray(built["RayCluster", "paceline"])


def test_ray_job_meets_kuberays_schema_which_refuses_an_unknown_field():
    validate_ray(RAY_JOB)
    with pytest.raises(jsonschema.ValidationError, match="entryPoint"):
        validate_ray(RAY_JOB | {"spec": RAY_JOB["spec"] | {"entryPoint": "paceline"}})


def test_pods_are_restricted_probed_and_bounded(built):
    assert built["Namespace", "paceline"]["metadata"]["labels"]["pod-security.kubernetes.io/enforce"] == "restricted"
    containers = [built["RayCluster", "paceline"]["spec"]["autoscalerOptions"]]
    for name, (_, pod) in pods(built).items():
        assert pod["securityContext"]["runAsNonRoot"], name
        assert pod["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}, name
        assert all(
            set(volume) <= {"name", "configMap", "emptyDir", "persistentVolumeClaim"} for volume in pod["volumes"]
        )
        assert all({"readinessProbe", "livenessProbe"} <= set(container) for container in pod["containers"]), name
        containers += pod["containers"] + pod.get("initContainers", [])
    for container in containers:
        assert container["securityContext"]["allowPrivilegeEscalation"] is False
        assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
        assert all({"cpu", "memory"} <= set(container["resources"][bound]) for bound in ("requests", "limits"))


def test_secrets_come_by_reference_to_the_keys_that_the_manual_creates(built):
    manual = (ROOT / "docs/deploy.md").read_text()
    variables = [item for _, pod in pods(built).values() for item in pod["containers"][0].get("env", [])]
    references = [item["valueFrom"]["secretKeyRef"] for item in variables if item["name"] in (*SECRETS, "PGPASSWORD")]
    assert references and not any(kind == "Secret" for kind, _ in built)
    assert all(f"--from-literal={reference['key']}=" in manual for reference in references)
    (name,) = {reference["name"] for reference in references}
    assert built["RayCluster", "paceline"]["spec"]["authOptions"] == {"mode": "token", "secretName": name}


def test_ray_nodes_match_the_image_share_the_store_and_have_room_in_shared_memory(built):
    ray = built["RayCluster", "paceline"]["spec"]
    assert ray["rayVersion"] == pins("common")["ray"]
    for group in (ray["headGroupSpec"], *ray["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in pod["containers"][0]["volumeMounts"]}
        store = mounted[built["ConfigMap", "paceline"]["data"]["PACELINE_STORE"]]["persistentVolumeClaim"]
        assert built["PersistentVolumeClaim", store["claimName"]]["spec"]["accessModes"] == ["ReadWriteMany"]
        shared = mounted["/dev/shm"]["emptyDir"]
        assert shared["medium"] == "Memory"
        assert int(shared["sizeLimit"].removesuffix("Gi")) << 30 > int(group["rayStartParams"]["object-store-memory"])


def test_gpu_workers_scale_from_zero_and_the_head_offers_nothing_to_train_on():
    ray = build("gpu")["RayCluster", "paceline"]["spec"]
    (group,) = ray["workerGroupSpecs"]
    assert ray["enableInTreeAutoscaling"] and group["minReplicas"] == group["replicas"] == 0 < group["maxReplicas"]
    worker = group["template"]["spec"]["containers"][0]
    assert worker["resources"]["limits"]["nvidia.com/gpu"] == 1 and worker["image"].endswith("-cuda")
    assert ray["headGroupSpec"]["rayStartParams"]["num-cpus"] == "0"
    assert build("gpu")["ConfigMap", "paceline"]["data"]["PACELINE_DEVICE"] == "gpu"


def test_mlflow_admits_its_service_name_and_its_public_address(built):
    settings = built["ConfigMap", "paceline"]["data"]
    for address in ("MLFLOW_TRACKING_URI", "PACELINE_MLFLOW_URL"):
        assert urlsplit(settings[address]).netloc in settings["MLFLOW_SERVER_ALLOWED_HOSTS"].split(",")


def test_network_policies_admit_just_the_connections_that_a_study_makes(built):
    labels = {name: pod[0] for name, pod in pods(built).items()}

    def selected(selector):
        return [name for name in labels if selector.get("matchLabels", {}).items() <= labels[name].items()]

    policies = [item["spec"] for (kind, _), item in built.items() if kind == "NetworkPolicy"]
    assert any(not policy["podSelector"] and policy["policyTypes"] == ["Ingress", "Egress"] for policy in policies)
    admitted = {
        (source, target, port["port"])
        for policy in policies
        for target in selected(policy["podSelector"])
        for rule in policy.get("ingress", [])
        for peer in rule["from"]
        if "namespaceSelector" not in peer
        for source in selected(peer["podSelector"])
        for port in rule.get("ports", [{"port": "any"}])
    }
    assert admitted == {
        ("api", "head", 8265),
        *((source, "postgres", 5432) for source in ("api", "head", "mlflow")),
        *((source, "mlflow", 5000) for source in ("api", "head")),
        *((source, target, "any") for source in ("head", "worker") for target in ("head", "worker")),
    }


@pytest.mark.needs_program("docker-compose")
def test_pods_have_the_images_commands_and_addresses_that_the_compose_topology_runs(built):
    services = compose_config(dict.fromkeys(SECRETS, "secret"))["services"]
    for name in ("postgres", "mlflow", "api"):
        container = pods(built)[name][1]["containers"][0]
        assert (container["image"], container.get("command")) == (services[name]["image"], services[name]["command"])
    for name in ("PACELINE_STORAGE", "PACELINE_STORE", "PACELINE_DATA_DIR", "MLFLOW_TRACKING_URI"):
        assert built["ConfigMap", "paceline"]["data"][name] == services["head"]["environment"][name]
