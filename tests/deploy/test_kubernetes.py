"""The manifests, before a real API server, its Job controller and the Dask operator."""

import json
from contextlib import ExitStack

import pytest
import yaml

import kinsplit
from tests.deploy.image import terminate
from tests.deploy.kubernetes import control_plane, selects
from tests.deploy.programs import ROOT, assert_loopback_only, wait_for

MANIFESTS = ROOT / "deploy/kubernetes"


def manifest(name, old="", new=""):
    text = (MANIFESTS / name).read_text()
    assert old in text
    return yaml.safe_load(text.replace(old, new))


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as plane:
        plane.kubectl("apply", "--filename", MANIFESTS / "common.yaml")
        wait_for(lambda: plane.get("serviceaccounts"))
        yield plane


@pytest.fixture
def configure(kubernetes, proxy):
    """Points the secret at the test's server, and replaces words of the job file."""
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "kinsplit-storage"}}
    kubernetes.apply(secret | {"stringData": proxy.s3.environment})

    def replace(old, new):
        text = (MANIFESTS / "common.yaml").read_text()
        assert old in text
        kubernetes.kubectl("apply", "--filename=-", input=text.replace(old, new))

    return replace


def test_the_manifests_are_valid_as_they_stand(kubernetes):
    strictly = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    assert "daskjob" in kubernetes.kubectl("apply", *strictly, "--filename", MANIFESTS).stdout


@pytest.mark.parametrize("name", ["daskjob.yaml", "cronjob.yaml"])
def test_the_manifests_name_this_version(name):
    assert f"/kinsplit:{kinsplit.__version__}\n" in (MANIFESTS / name).read_text()


@pytest.mark.parametrize(
    ("name", "old", "new", "complaint"),
    [
        ("daskjob.yaml", "envFrom", "envForm", "unknown field"),
        ("daskjob.yaml", "replicas: 8", "replicas: many", "must be of type integer"),
        ("cronjob.yaml", "onExitCodes", "onExitCode", "unknown field"),
        ("cronjob.yaml", "runAsNonRoot: true", "runAsNonRoot: false", "PodSecurity"),
    ],
)
def test_a_spoilt_manifest_is_refused(kubernetes, name, old, new, complaint):
    refusal = kubernetes.apply(manifest(name, old, new), "--dry-run=server", code=1)
    assert complaint in refusal.stderr


def test_the_daskjob_outlasts_an_outage(kubernetes, image, configure, proxy, assert_right):
    configure('patience = "10min"', 'patience = "2s"')
    kubernetes.apply(manifest("daskjob.yaml", "replicas: 8", "replicas: 2"))
    (scheduler,) = kubernetes.waiting_pods("dask.org/component=scheduler")
    workers = kubernetes.waiting_pods("dask.org/component=worker", count=2)
    (runner,) = kubernetes.waiting_pods("dask.org/component=job-runner")

    assert [service["spec"]["type"] for service in kubernetes.get("services")] == ["ClusterIP"]
    policy = kubernetes.get("networkpolicy", "kinsplit")["spec"]
    ((peer,),) = (rule["from"] for rule in policy["ingress"])
    for pod in [scheduler, *workers, runner]:
        assert selects(policy["podSelector"]["matchLabels"], pod)
        assert selects(peer["podSelector"]["matchLabels"], pod)

    with ExitStack() as stack:
        cluster = [stack.enter_context(kubernetes.running(p, image)) for p in [scheduler, *workers]]
        wait_for(lambda: all("Registered to" in kubernetes.log(p).read_text() for p in workers))
        assert_loopback_only(*cluster)
        log = kubernetes.log(runner)
        proxy.fault = lambda request: None if "exited 75" in log.read_text() else "503"
        with kubernetes.running(runner, image) as driver:
            assert kubernetes.finish(runner, driver) == 0
    assert "Attempt 1 of 5 exited 75" in log.read_text()
    assert "Receive client connection" in kubernetes.log(scheduler).read_text()
    assert_right("s3://splits/once/v1")
    wait_for(lambda: kubernetes.get("daskjob", "kinsplit")["status"]["jobStatus"] == "Successful")
    wait_for(lambda: not kubernetes.get("deployments"))


def start_job(kubernetes, name, series):
    """Returns a function that waits for the Job's next pod."""
    kubernetes.apply(manifest("cronjob.yaml", "=s3://splits", f"={series}"))
    kubernetes.kubectl("create", "job", name, "--from=cronjob/kinsplit-weekly")
    return lambda: kubernetes.waiting_pods(f"batch.kubernetes.io/job-name={name}")[0]


def ending(kubernetes, name):
    """Why the Job ended, and how many failures it counted."""

    def ended():
        status = kubernetes.get("job", name)["status"]
        final = [c for c in status.get("conditions", []) if c["type"] in ("Complete", "Failed")]
        return final and (final[0]["reason"], status.get("failed", 0))

    return wait_for(ended)


def test_the_cronjob_outlasts_an_outage_and_an_eviction(
    kubernetes, image, configure, proxy, stalled, assert_right
):
    next_pod = start_job(kubernetes, "week-1", "s3://splits/cron")
    configure('patience = "10min"', 'patience = "1s"')
    proxy.fault = lambda request: "503"
    with kubernetes.running(pod := next_pod(), image) as driver:
        assert kubernetes.finish(pod, driver) == 75

    configure("", "")
    with stalled() as is_stalled, kubernetes.running(pod := next_pod(), image) as driver:
        wait_for(is_stalled)
        assert_loopback_only(driver)
        terminate(driver)
        assert kubernetes.finish(pod, driver, ["DisruptionTarget"]) == 143

    with kubernetes.running(pod := next_pod(), image) as driver:
        assert kubernetes.finish(pod, driver) == 0
    assert ending(kubernetes, "week-1") == ("CompletionsReached", 1)
    assert_right("s3://splits/cron/week-1")
    assert json.loads(kubernetes.log(pod).read_text().splitlines()[0])


def test_each_job_of_the_cronjob_continues_the_series(kubernetes, image, configure, weeks):
    configure("s3://corpus/", weeks.settings["metadata"].removesuffix("metadata"))

    def interval(week, fails):
        next_pod = start_job(kubernetes, name := f"interval-{week}", weeks.root)
        with kubernetes.running(pod := next_pod(), image) as driver:
            assert kubernetes.finish(pod, driver) == (3 if fails else 0)
        ended = ("PodFailurePolicy", 1) if fails else ("CompletionsReached", 0)
        assert ending(kubernetes, name) == ended
        return f"{weeks.root}/{name}"

    weeks.play(interval)
