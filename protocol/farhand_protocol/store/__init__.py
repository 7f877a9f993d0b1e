"""Typed calls of the Lua transitions: `producer` for clients, `worker` for workers."""
