"""The image's own steps, the wheel, and the shell scripts."""

import re

import pytest

from tests.deploy.image import terminate
from tests.deploy.programs import BIN, PATIENCE_S, ROOT, run, started, virtual_environment, wait_for
from tests.servers import program


@pytest.fixture
def container(image, s3, tmp_path):
    tmp_path.chmod(0o755)
    return image.container(s3.environment, {"/tmp": image.volume(), "/job": tmp_path})


def test_the_image_splits_a_bucket_without_root(container, job_file, assert_right):
    assert run(*container, "id", "--user").stdout.strip() != "0"
    output = "s3://splits/image"
    run(*container, "kinsplit", "run", f"/job/{job_file().name}", "--output", output)
    assert_right(output)
    run(*container, "kinsplit", "verify", output)
    assert run(*container, "find", "/tmp/numba", "-name", "rounding.*").stdout


def test_the_image_has_every_store_and_a_default_command(image, container):
    run(*container, "python", "-c", "import adlfs, gcsfs, s3fs")
    assert "Usage" in run(*container, *image.default_command).stdout


def test_the_image_holds_the_locked_packages_and_no_others(container):
    def names(text):
        return set(re.sub(r"[-_.]+", "-", text.lower()).split())

    locked = names((ROOT / "deploy/requirements.txt").read_text())
    extra = names(run(*container, "pip", "list", "--format=freeze").stdout) - locked
    assert {line.partition("==")[0] for line in extra} <= {"kinsplit", "pip", "setuptools"}


@pytest.mark.parametrize(("code", "attempts"), [(0, 1), (3, 1), (75, 3)])
def test_retry_repeats_only_what_is_worth_it(container, code, attempts):
    done = run(*container, "retry", 3, 0, "sh", "-c", f"echo ran; exit {code}", code=code)
    assert done.stdout.count("ran") == attempts


def test_retry_passes_sigterm_on_and_waits(container, tmp_path):
    log = tmp_path / "log"
    script = "trap 'sleep 1; echo tidied; exit 75' TERM; echo ready; while sleep 0.1; do :; done"
    with started(*container, "retry", 3, 0, "sh", "-c", script, log=log) as process:
        wait_for(log.read_text)
        terminate(process)
        assert process.wait(PATIENCE_S) == 143
    assert log.read_text().split() == ["ready", "tidied"]


def test_the_wheel_splits_a_bucket_outside_the_checkout(s3, job_file, assert_right, tmp_path):
    run(BIN / "uv", "build", "--out-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    installed = virtual_environment(tmp_path / "venv", f"{wheel}[s3]") / "kinsplit"
    output = "s3://splits/wheel"
    run(installed, "run", job_file(), "--output", output, *s3.flags, cwd=tmp_path)
    assert_right(output)


def test_shellcheck_passes_every_script():
    files = [path for path in [ROOT / ".ci/run", *ROOT.glob("deploy/**/*")] if path.is_file()]
    run(program("shellcheck"), *(path for path in files if path.read_text().startswith("#!")))
