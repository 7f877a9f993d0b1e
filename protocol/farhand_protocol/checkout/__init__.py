"""Builds a `.git` like the caller's: for a workspace, and for a plain job."""
