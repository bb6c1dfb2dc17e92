"""Type aliases for model inputs and outputs. This module imports numpy, so `core.options` must not import it."""

from collections.abc import Callable

import numpy as np

Outputs = list[np.ndarray]
ForwardFunction = Callable[[np.ndarray], Outputs]
