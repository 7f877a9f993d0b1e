"""Reads and writes the objects of a fleet's store: a shared folder, or an S3 bucket."""
