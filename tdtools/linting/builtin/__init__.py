"""The built-in rules. They know of a task only what any plugin can: its public interface."""

from tdtools.linting.builtin.notch import notch_rules
from tdtools.linting.builtin.registers import unknown_register
from tdtools.linting.builtin.weights import kernel_dma_out_of_bounds
from tdtools.linting.rules import Rule
from tdtools.notch import M3, Profile
from tdtools.program import Program

# These run with --strict, and always on an .anec.
VALIDITY_RULES: tuple[Rule, ...] = ()


def builtin_rules(profile: Profile = M3) -> tuple[Rule, ...]:
    """Return every built-in rule, with one chip's figures."""
    return (*notch_rules(profile), kernel_dma_out_of_bounds, unknown_register, *VALIDITY_RULES)


def count_partly_checked(program: Program) -> int:
    """Return the number of tasks on which some validity rule has to stay silent."""
    return len(program.tasks)
