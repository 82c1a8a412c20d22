"""Type aliases of the runtime."""

from collections.abc import Callable, Mapping

import numpy as np

Arrays = dict[str, np.ndarray]
RunFunction = Callable[[Mapping[str, np.ndarray]], Arrays]
