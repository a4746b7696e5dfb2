"""Matrix products and convolutions in 16-bit integers, which AVX2 multiplies at twice the rate of float32.

Each row of the left matrix and each column of the right is scaled to a norm just under 2^15. By the Cauchy-Schwarz
inequality no sum can then overflow 32 bits, for any data. The error is about that of float16.
"""

import numpy as np

# Lower bounds for a kernel's output. They are here so that importing them does not load Numba.
NO_CLAMP = np.float32(-np.inf)
RELU_CLAMP = np.float32(0)
