"""Carries a job's question for a password to whoever can answer it."""
