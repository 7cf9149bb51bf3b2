"""Says what a rule, a register, an offset or a chip is."""
