"""Timing, memory and bandwidth on the CPU."""

import ctypes
import mmap
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

FLUSH_BYTES, BANDWIDTH_BYTES = 128 << 20, 256 << 20


def warm_memory(size):
    """On huge pages, and already faulted in."""
    memory = mmap.mmap(-1, size + (2 << 20), flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, np.uint8)[:size]
    array.fill(1)
    return array


def _proc_field(file, name):
    return re.findall(rf"{name}\s*:\s*(.*)", Path("/proc", file).read_text())


class CpuMachine:
    def __init__(self, threads):
        self._pool, self._threads = ThreadPoolExecutor(threads), threads
        self._flush = warm_memory(FLUSH_BYTES).view(np.int64)
        self._source, self._target = warm_memory(BANDWIDTH_BYTES), warm_memory(BANDWIDTH_BYTES)

    def bandwidth(self):
        """One sample, in GB/s. Any op that returns a large new tensor is bound by fresh_fill."""
        share = BANDWIDTH_BYTES // self._threads
        offset = self._source.ctypes.data - self._target.ctypes.data

        def gbps(move, target):
            starts = [target.ctypes.data + i * share for i in range(self._threads)]
            return BANDWIDTH_BYTES / self.time(lambda: list(self._pool.map(move, starts)))[1] / 1e9

        def fill(at):
            ctypes.memset(at, 7, share)  # not 0, which some processors store faster

        return {
            "copy": 2 * gbps(lambda at: ctypes.memmove(at, at + offset, share), self._target),
            "fill": gbps(fill, self._target),
            "fresh_fill": gbps(fill, np.empty(BANDWIDTH_BYTES, np.uint8)),
        }

    def describe(self):
        huge_pages = Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
        return {
            "cpu": (_proc_field("cpuinfo", "model name") or ["unknown"])[0],
            "threads": self._threads,
            "transparent_huge_pages": re.findall(r"\[(.*)\]", huge_pages)[0],
        }

    def time(self, call):
        """Returns the result too, so that freeing it is not timed."""
        list(self._pool.map(np.sum, np.array_split(self._flush, self._threads)))
        start = time.perf_counter()
        result = call()
        return result, time.perf_counter() - start

    def peak_bytes(self, call):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _proc_field("self/status", "VmRSS")[0]
        call()
        return (
            int(_proc_field("self/status", "VmHWM")[0].split()[0]) - int(before.split()[0])
        ) * 1024
