"""The figures and the violations of a run."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from farhand import Finished
from tests.chaos.checks import History, count_harm, count_losses, count_uses

_EXAMPLES = 3


@dataclass
class Report:
    seed: int
    seconds: float = 0
    histories: list[History] = field(default_factory=list)
    faults: Counter = field(default_factory=Counter)
    hits: Counter = field(default_factory=Counter)
    late_commits: Counter = field(default_factory=Counter)
    dropped: Counter = field(default_factory=Counter)
    malformed: Counter = field(default_factory=Counter)
    forgotten: Counter = field(default_factory=Counter)
    starts: Counter = field(default_factory=Counter)
    copies: Counter = field(default_factory=Counter)
    violations: list[tuple[str, str]] = field(default_factory=list)

    def __str__(self):
        jobs = self.histories
        ends = [event for job in jobs for event in job.events if isinstance(event, Finished)]
        starts = sum(record.what == "start" for job in jobs for record in job.records)
        states = Counter(job.status.state for job in jobs)
        losses = Counter(end.reason for end in ends if end.state == "lost")
        excused = sum(count for what, count in self.starts.items() if what.startswith("passed"))
        lines = [
            f"seed: {self.seed}",
            f"jobs: {len(jobs)} ({_listed(states)})",
            f"attempts: {len(ends)} ({_listed(Counter(end.state for end in ends))})",
            f"attempts that recorded a start: {starts}",
            f"lost attempts: {_listed(losses)}; {_listed(count_harm(jobs))}",
            f"jobs by kind: {_listed(Counter(job.task.kind for job in jobs))}",
            f"lost attempts by kind: {_listed(count_losses(jobs))}",
            f"jobs that restored their workspace: {sum(job.status.restored for job in jobs)}",
            f"copies of workspaces: {_listed(self.copies)}",
            f"faults: {self.faults.total()} ({_listed(self.faults)})",
            f"running attempts hit: {_listed(self.hits)}",
            f"commits of a scheduler that had been replaced: {_listed(self.late_commits)}",
            f"users: {_listed(count_uses(jobs))}; replies dropped: {_listed(self.dropped)}",
            f"malformed jobs: {self.malformed.total()} ({_listed(self.malformed)})",
            f"jobs of which a failover forgot something: {_listed(self.forgotten)}",
            f"kills that a failover undid: {sum(job.killed_twice for job in jobs)}",
            f"jobs by user: {_listed(Counter(job.status.user for job in jobs))}",
            f"starts that {_listed(self.starts)}",
            f"starts that passed a limit beside a lost attempt or a forgotten start: {excused}",
            f"seconds: {self.seconds:.1f}",
            f"violations: {len(self.violations)}",
        ]
        by_rule = defaultdict(list)
        for rule, detail in self.violations:
            by_rule[rule].append(detail)
        for rule, details in by_rule.items():
            lines += [f"  {rule}: {len(details)}", *(f"    {each}" for each in details[:_EXAMPLES])]
        return "\n".join(lines)


def _listed(counts):
    return ", ".join(f"{name} {count}" for name, count in sorted(counts.items()))
