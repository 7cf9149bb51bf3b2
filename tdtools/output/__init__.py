"""The terminal, JSON and the frame of a page. They know no product."""
