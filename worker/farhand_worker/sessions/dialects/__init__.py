"""How to talk to a session's process. Each dialect is a state machine without I/O."""
