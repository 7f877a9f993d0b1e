"""What producers and workers agree on, and the only code that talks to Redis. Not public."""

__version__ = "0.2.0"
