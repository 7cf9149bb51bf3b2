"""Task streams in any container: packets, framing, layouts and encoding."""
