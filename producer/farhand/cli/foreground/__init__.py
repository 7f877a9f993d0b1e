"""`run` and `attach`: standing in for a remote job on this machine."""
