"""Advice on a model's layers, and the rewrite that follows it."""

from tdtools.planning.plans import Plan, plan
from tdtools.planning.splitting import Split, split

__all__ = ["Plan", "Split", "plan", "split"]
