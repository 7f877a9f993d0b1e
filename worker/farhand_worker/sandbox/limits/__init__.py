"""The limits on a whole sandbox: memory, cores and disk."""
