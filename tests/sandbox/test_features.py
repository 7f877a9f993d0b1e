"""A worker offers only what works on its machine, and `doctor` has a cure for the rest."""

import os
import shutil

import pytest

from tests.support.sandbox_workers import WITH_ROOT, start_worker


def worker_with(cluster, folder, program, script):
    (folder / program).write_text(f"#!/bin/sh\n{script}\n")
    (folder / program).chmod(0o755)
    cluster.worker(env={"PATH": f"{folder}:{os.environ['PATH']}"})
    return {each.name: each for each in cluster.fleet.doctor()}


@pytest.mark.parametrize("kind", WITH_ROOT)
def test_a_worker_that_has_every_part_offers_everything(cluster, kind):
    start_worker(cluster, kind)
    [worker] = cluster.fleet.workers()
    assert worker.sandbox_lacks == {}
    assert set(worker.sandbox_has) == {"sandbox", "images", "real root", "public network", "builds"}


def test_an_old_bubblewrap_is_a_warning_with_an_install_command(cluster, tmp_path):
    check = worker_with(cluster, tmp_path, "bwrap", "echo bubblewrap 0.9.0")["sandboxes"]
    assert check.level == "warning"
    assert "bwrap 0.9 is older than 0.12; run `sudo " in check.message


def test_an_old_buildah_costs_only_builds(cluster, tmp_path):
    check = worker_with(cluster, tmp_path, "buildah", "echo buildah version 1.28.2")["builds"]
    assert (check.level, "conda-forge buildah" in check.message) == ("warning", True)
    (dockerfile := tmp_path / "context/Dockerfile").parent.mkdir()
    dockerfile.write_text("FROM scratch\n")
    job = cluster.fleet.submit("true", dockerfile=dockerfile)
    assert "offers no builds: buildah 1.28 is older" in job.why().summary
    cluster.fleet.run("true", sandbox=True, check=True)


def test_a_firewall_that_fails_costs_the_public_network(cluster, tmp_path):
    checks = worker_with(cluster, tmp_path, "nft", "echo 'no tables here' >&2; exit 1")
    assert "no public network on w1: no tables here" in checks["public network"].message
    job = cluster.fleet.submit("true", network="public")
    assert "offers no public network" in job.why().summary


def test_a_missing_program_is_named_with_its_package(cluster, tmp_path):
    for program in ("bwrap", "skopeo"):
        (tmp_path / program).symlink_to(shutil.which(program))
    cluster.worker(env={"PATH": str(tmp_path)})
    [worker] = cluster.fleet.workers()
    assert worker.sandbox_lacks["images"].startswith("umoci is not on its PATH; run `sudo apt-get")
