"""Live sessions: a process that stays, and the turns that it takes."""
