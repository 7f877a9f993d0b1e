"""Takes each claimed job from its claim to its stored outcome."""
