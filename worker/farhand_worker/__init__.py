"""The daemon that runs jobs. Not public: start it with `farhand worker`."""

# Keepers import this package without site-packages, so it imports nothing.
