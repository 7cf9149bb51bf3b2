"""From layer shapes to lane sizes and splits."""
