"""Pulls container images, and keeps them unpacked on disk."""
