"""Scheduling policy, without I/O. `scheduler.Scheduler` takes facts and returns decisions."""
