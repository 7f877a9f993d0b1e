"""Two network namespaces with no route out: a worker's machine, and the hosts around it."""

import shutil
import subprocess

from tests.support.cluster import Cluster, child
from tests.support.sandbox_workers import start_worker

PUBLIC, WORKERS_OWN = "11.22.33.44", "11.22.33.1"
PRIVATE = "10.9.8.7", "172.16.8.7", "192.168.8.7", "169.254.8.7", "100.64.8.7"


class Internet(Cluster):
    """Each address above serves port 80, and so does the loopback of the workers' machine.

    PUBLIC also echoes UDP on port 7, and is the address of every name.
    """

    def __init__(self, folder, open_folder):
        """`open_folder` is one that every user may enter."""
        socket = open_folder / "redis.sock"
        super().__init__(folder, "--unixsocket", socket, "--unixsocketperm", "777")
        self.socket_url = f"unix://{socket}"
        self._resolver = open_folder / "resolv.conf"
        self._resolver.write_text(f"nameserver {PUBLIC}\n")
        added = "".join(f"ip address add {each}/32 dev lo\n" for each in (PUBLIC, *PRIVATE))
        hosts = self._serve(added, PUBLIC)
        link = f"""ip link add up0 type veth peer name up1 netns {hosts}
            ip address add {WORKERS_OWN}/24 dev up0; ip link set up0 up
            nsenter -n -t {hosts} sh -ec 'ip address add 11.22.33.2/24 dev up1; ip link set up1 up'
            ip route add default via 11.22.33.2
        """
        # The start of a command that runs on the workers' machine.
        self.on_machine = [shutil.which("nsenter"), "-n", f"-t{self._serve(link, '127.0.0.1')}"]

    def add_worker(self, kind, *options):
        return start_worker(
            self,
            kind,
            *options,
            url=self.socket_url,
            script=f"mount --bind {self._resolver} /etc/resolv.conf",
            prefix=self.on_machine,
        )

    def _serve(self, script, address):
        text = f'PATH=$PATH:/usr/sbin; ip link set lo up\n{script}\nexec "$@"'
        command = ["unshare", "--net", "sh", "-ec", text, "sh", *child("tiny_internet", address)]
        process = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        self.callback(process.kill)
        assert process.stdout.readline() == b"ready\n"
        return process.pid
