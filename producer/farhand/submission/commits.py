"""Chooses the commits that a checkout gets."""

from collections.abc import Iterable, Set

from farhand_protocol.changes.git import Git
from farhand_protocol.model.syncing import ALL_COMMITS

Graph = dict[str, list[str]]  # Each commit's parents, which need not be in the graph.

_BATCH = 200
# In a history with many merges, the lines of descent may never all meet in one commit.
_MOST_ROUNDS = 4


def ancestors(git: Git, tips: Iterable[str], depth: int, ends: Set[str] = frozenset()) -> Graph:
    """`depth` commits along each line, as `git clone --depth` gives. No line goes past `ends`."""
    known = _graph(git, "--no-walk", of=tips)
    found: Graph = {}
    level, batch = set(known), _BATCH
    while level and depth:
        while unknown := level - known.keys():
            is_whole = depth > ALL_COMMITS // 2 and not ends
            known |= _graph(git, *([] if is_whole else [f"--max-count={batch}"]), of=unknown)
            level -= unknown if unknown.isdisjoint(known) else set()  # They are not here at all.
            batch *= 2
        found |= {commit: known[commit] for commit in level}
        level = {each for commit in level - ends for each in known[commit] if each not in found}
        depth -= 1
    return found


def back_to_merge_base(git: Git, head: str, other: str, most: int) -> Graph | None:
    """What `git diff other...head` and `git log other..head` need. None past `most` commits."""
    if not (bases := git.line("merge-base", "--all", head, other, fine=(0, 1)).split()):
        return _graph(git, "--no-walk", of=[other])
    found = None
    for _ in range(_MOST_ROUNDS):
        span = [head, other, *(f"^{base}" for base in bases)]
        if len(above := _graph(git, f"--max-count={most + 1}", of=span)) > most:
            break
        edge = {parent for parents in above.values() for parent in parents} - above.keys()
        found = above | _graph(git, "--no-walk", of=edge | set(bases))
        # A line that forked below the merge base must be joined up with it too, or git would
        # take the commit that it forked from for one side's own.
        if len(edge) < 2:
            break
        if not (bases := git.line("merge-base", "--octopus", *edge, fine=(0, 1)).split()):
            break
    return found


def _graph(git: Git, *options: str, of: Iterable[str]) -> Graph:
    rows = (line.decode().split() for line in git.rev_list("--parents", *options, of=of))
    return {commit: parents for commit, *parents in rows}
