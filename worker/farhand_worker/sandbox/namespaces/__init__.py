"""A sandbox's namespaces: its users, its view of the files, and the processes that hold it open."""
