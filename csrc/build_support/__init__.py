"""Build-time code, shared by setup.py, the kernel tests and the benchmarks."""
