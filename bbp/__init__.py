"""Block-bypass profiles across a language model's training checkpoints."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"
__all__ = ["BbpError", "Monitor", "Profile", "TrainerCallback", "bypassed", "profile"]

if TYPE_CHECKING:
    from bbp.callback import TrainerCallback
    from bbp.errors import BbpError
    from bbp.training import Monitor, Profile, bypassed, profile

_MODULES = {"BbpError": "errors", "TrainerCallback": "callback"}


def __getattr__(name: str) -> Any:
    """Each name is imported on first use, so that `import bbp` is quick."""
    if name not in __all__:
        raise AttributeError(f"module 'bbp' has no attribute {name!r}")
    return getattr(import_module(f"bbp.{_MODULES.get(name, 'training')}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
