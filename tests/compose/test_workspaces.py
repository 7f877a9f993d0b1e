"""The container that holds a workspace is killed."""

from tests.compose.containers import docker
from tests.support.waiting import until


def test_workspace_is_restored_in_another_container(stack):
    space = stack.fleet.workspace("w", setup="echo $FARHAND_WORKER >> /tmp/set-up", move_after=0.1)
    space.run("echo kept > note", check=True)
    holder = space.checkpoint().worker
    docker("kill", holder)
    result = space.run("cat note /tmp/set-up", text=True, check=True)
    assert (result.status.restored, result.status.worker != holder) == (True, True)
    assert result.stdout == f"kept\n{result.status.worker}\n"
    space.remove(force=True)
    until(lambda: not stack.fleet.workspaces())
