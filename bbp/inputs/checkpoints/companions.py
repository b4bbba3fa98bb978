"""What a checkpoint needs and does not hold itself: an adapter's base model, and a config for bare weights."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from bbp.core.errors import BbpError, CheckpointError
from bbp.inputs.checkpoints.addresses import absolute, address_of, is_folder


@dataclass(frozen=True)
class Companions:
    """They are stored with each checkpoint, so that no later command needs to be told again."""

    base: str | None = None  # the address from --base
    config: str | None = None  # the address from --config
    named_base: str | None = None  # where the name in the adapter's own config led, from the folder of that time
    commits: dict[str, str] = field(default_factory=dict)  # by hub address

    @classmethod
    def given(cls, base: str | None, config: str | None) -> "Companions":
        return cls(_given("--base", base), _given("--config", config))

    def with_stored(self, own: str | None, others: Iterable[str | None]) -> "Companions":
        """What is not given comes from the checkpoint's own record, or else from another's of its run."""
        found = replace(self, named_base=json.loads(own)["named_base"]) if own else self
        for stored in (Companions(**json.loads(text)) for text in (own, *others) if text):
            commits = stored.commits | found.commits
            found = replace(
                found, base=found.base or stored.base, config=found.config or stored.config, commits=commits
            )
        return found

    def to_json(self) -> str | None:
        return None if self == Companions() else json.dumps(asdict(self), sort_keys=True)

    def base_named_by(self, adapter: Mapping[str, Any], where: str) -> str:
        if self.named_base and (not is_folder(self.named_base) or Path(self.named_base).exists()):
            return self.named_base
        name, revision = adapter.get("base_model_name_or_path"), adapter.get("revision")
        if not name:
            raise CheckpointError(f"The adapter in {where} does not name its base model. Give it with --base.")
        try:
            address = address_of(str(name))
        except BbpError:
            raise CheckpointError(
                f"The adapter in {where} was trained on {name}, which is not here. Give that model with --base."
            ) from None
        return address if is_folder(address) or not revision else f"{name}@{revision}"


def _given(option: str, argument: str | None) -> str | None:
    if argument is None:
        return None
    if option == "--config" and Path(argument).expanduser().is_file():
        return absolute(Path(argument))
    try:
        if not argument.endswith(".json"):
            return address_of(argument)
    except BbpError:
        pass
    wanted = "a model" if option == "--base" else "a config.json, a folder that holds one"
    raise BbpError(f"{option} {argument} is neither {wanted} nor a hub id. Check the path.")
