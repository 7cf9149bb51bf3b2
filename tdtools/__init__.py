"""Decode, diff and lint Apple Neural Engine programs.

The names in `__all__` are the public interface; docs/library.md describes them.
"""

from tdtools import notch
from tdtools.building import build_file, build_task
from tdtools.comparing.differences import Diff, diff
from tdtools.containers.buffers import Tensor
from tdtools.descriptors.generations import Schema, schema
from tdtools.errors import BuildError, Error, FormatError, RuleError, SchemaError, UsageError
from tdtools.linting.engine import lint
from tdtools.linting.rules import Finding, Problem, Rule, rule
from tdtools.loading import load, strip
from tdtools.notch.splits import suggest_split
from tdtools.program import IncompleteError, Procedure, Program
from tdtools.program.lanes import Lane
from tdtools.program.tasks import Task

__all__ = [
    "BuildError",
    "Diff",
    "Error",
    "Finding",
    "FormatError",
    "IncompleteError",
    "Lane",
    "Problem",
    "Procedure",
    "Program",
    "Rule",
    "RuleError",
    "Schema",
    "SchemaError",
    "Task",
    "Tensor",
    "UsageError",
    "build_file",
    "build_task",
    "diff",
    "lint",
    "load",
    "notch",
    "rule",
    "schema",
    "strip",
    "suggest_split",
]
