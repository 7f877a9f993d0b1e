"""The private Redis and worker that serve a client without a URL."""
