"""`--gpus` in a sandbox. The devices and the driver are stand-ins, in the worker's own mounts."""

import pytest

from tests.support.namespaces import needs
from tests.support.sandbox_workers import start_worker
from tests.support.waiting import until, wait_for_output

pytestmark = needs()

LOOK = "echo $CUDA_VISIBLE_DEVICES /dev/nvidia*; head -c 1 /dev/nvidia[0-9]* > /dev/null"


@pytest.mark.parametrize("kind", ["root", "bare"])
def test_a_job_has_the_devices_that_it_has_booked(cluster, image, place, name, kind):
    (folder := place / name).mkdir()
    (folder / "nvidia-smi").write_text("#!/bin/sh\necho from the driver\n")
    (folder / "nvidia-smi").chmod(0o755)
    script = f"""mkdir {folder}/dev; mount -t tmpfs -o mode=755 tmpfs {folder}/dev; cd {folder}/dev
        cp -a /dev/null /dev/zero /dev/full /dev/*random /dev/tty /dev/ptmx /dev/fd .
        for each in pts shm; do mkdir $each; mount --bind /dev/$each $each; done
        for each in 0 1 ctl; do mknod -m 666 nvidia$each c 1 5; done
        mount --rbind . /dev; PATH={folder}:$PATH"""
    start_worker(cluster, kind, "--gpus", "0,1", script=script)
    fleet = cluster.fleet
    assert fleet.run("echo /dev/nvidia*", sandbox=True).stdout == b"/dev/nvidia*\n"

    holding = fleet.submit(f"{LOOK}; sleep 300", gpus=1, sandbox=True)
    wait_for_output(holding, b"0 /dev/nvidia0 /dev/nvidiactl\n")
    space = fleet.workspace("w", image=image)
    found = space.run(f"nvidia-smi; {LOOK}", gpus=1, check=True).stdout
    assert found == b"from the driver\n0 /dev/nvidia1 /dev/nvidiactl\n"
    until(lambda: space.run("echo /dev/nvidia*").stdout == b"/dev/nvidia*\n", "the GPU to go")
