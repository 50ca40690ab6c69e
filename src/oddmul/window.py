"""How a convolution's filter moves along one axis, as the plain data that back ends share."""

from typing import NamedTuple


class Window(NamedTuple):
    size: int  # of the input
    taps: int
    stride: int
    dilation: int
    padding: int  # before the input,
    trailing: int  # and after it

    @property
    def reach(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    @property
    def steps(self) -> int:
        return (self.padding + self.size + self.trailing - self.reach) // self.stride + 1
