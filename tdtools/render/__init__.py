"""Views of the same results: text, JSON and HTML."""
