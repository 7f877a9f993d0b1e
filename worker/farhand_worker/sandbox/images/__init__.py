"""Pulls and builds container images, and keeps them unpacked on disk."""
