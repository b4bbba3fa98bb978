"""The array formats of the BLOB columns."""

import json
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray


def pack_token_values(values: Mapping[str, NDArray[np.float32]]) -> tuple[str, bytes]:
    """Named [position] arrays as the `fields` and `data` of `token_values`."""
    return json.dumps(list(values)), np.stack(list(values.values())).astype("<f4").tobytes()
