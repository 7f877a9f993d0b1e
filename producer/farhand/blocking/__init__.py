"""A blocking facade over `farhand.aio`."""
