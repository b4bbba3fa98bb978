"""The error that bbp raises for any refusal."""

from bbp.core.errors import BbpError

__all__ = ["BbpError"]
