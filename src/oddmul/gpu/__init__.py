"""The GPU back end, in Triton. Arguments reach it already checked. Importing it imports torch and Triton."""

from oddmul import extras

extras.require("gpu", "torch", "triton")
