"""Passes through a model: the sweep, hooks, the plain reference, and scoring what they return."""
