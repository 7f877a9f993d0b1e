"""Connections to Redis that outlast outages and failovers, and those that go through it."""
