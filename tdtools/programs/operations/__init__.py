"""What a task means. This is the only place that works that out from its registers."""
