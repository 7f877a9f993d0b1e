"""What sandboxes can have on this worker. trial.py finds that out."""

from dataclasses import dataclass, field

from farhand_protocol.model.sandbox import FEATURES, HAS_USERS
from farhand_worker.sandbox.limits.cgroups import Group
from farhand_worker.sandbox.namespaces.outer import OuterNamespace
from farhand_worker.sandbox.network.public import PublicNetwork


@dataclass
class Features:
    bubblewrap: str
    one_user: OuterNamespace
    cgroups: Group
    all_users: OuterNamespace | None = None
    public_network: PublicNetwork | None = None
    builders: tuple[str, str] | None = None  # The paths of buildah and umoci.
    abilities: list[str] = field(default_factory=list)  # As the worker's labels.
    lacks: dict[str, str] = field(default_factory=dict)  # By a feature's name: the cause and cure.

    @property
    def widest(self) -> OuterNamespace:
        return self.all_users or self.one_user

    @property
    def why_no_users(self) -> str:
        return self.lacks.get(FEATURES[HAS_USERS], "see `farhand doctor`")

    @property
    def enforces(self) -> dict[str, str]:
        found = {name: f"cgroup v{it.version}" for name, it in self.cgroups.controllers.items()}
        ways = {
            "memory": found.get("memory", "polling"),
            "cpus": found.get("cpu"),
            "disk": "polling",
        }
        return {limit: way for limit, way in ways.items() if way}
