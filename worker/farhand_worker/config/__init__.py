"""How the worker is set up: its flags, its log, its machine, its users and its secrets."""
