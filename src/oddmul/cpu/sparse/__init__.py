"""Sparse convolution: finding which rows meet (`keys`, `rulebooks`), and combining them (`products`, `channels`)."""
