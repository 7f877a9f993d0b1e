"""The one implementation of the client."""
