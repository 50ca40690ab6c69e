"""As much of `cumm.tensorview` as spconv's voxelisers need."""

import numpy as np


class Tensor:
    def __init__(self, array: np.ndarray) -> None:
        self._array, self.shape = array, list(array.shape)

    def numpy(self) -> np.ndarray:
        return self._array.copy()

    def numpy_view(self) -> np.ndarray:
        return self._array


from_numpy = Tensor
