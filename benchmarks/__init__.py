"""Foveal timed beside other attention kernels. Run `python -m benchmarks --help`."""
