"""A job's private copy of a synced tree, and the files that it sends back or leaves here."""
