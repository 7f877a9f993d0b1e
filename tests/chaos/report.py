"""The figures and the violations of a run."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from farhand import Finished
from tests.chaos.checks import History, count_harm

_EXAMPLES = 3


@dataclass(frozen=True)
class Report:
    seed: int
    seconds: float
    histories: list[History]
    faults: Counter
    hits: Counter
    violations: list[tuple[str, str]]

    def __str__(self):
        jobs = self.histories
        ends = [event for job in jobs for event in job.events if isinstance(event, Finished)]
        starts = sum(record.what == "start" for job in jobs for record in job.records)
        states = Counter(job.status.state for job in jobs)
        losses = Counter(end.reason for end in ends if end.state == "lost")
        lines = [
            f"seed: {self.seed}",
            f"jobs: {len(jobs)} ({_listed(states)})",
            f"attempts: {len(ends)} ({_listed(Counter(end.state for end in ends))})",
            f"attempts that recorded a start: {starts}",
            f"lost attempts: {_listed(losses)}; {_listed(count_harm(jobs))}",
            f"faults: {self.faults.total()} ({_listed(self.faults)})",
            f"running attempts hit: {_listed(self.hits)}",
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
