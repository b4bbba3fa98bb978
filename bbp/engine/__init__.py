"""Measuring: the only package that imports torch."""
