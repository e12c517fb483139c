"""Imitates a container's restrictions, by forbidding system calls with a seccomp filter."""

import ctypes
import platform
import struct

from convcheck.sandbox.linux import call_libc

NUMBERS = {"x86_64": {"unshare": 272, "seccomp": 317}, "aarch64": {"unshare": 97, "seccomp": 277}}


def forbidding(*calls):
    """Return a `preexec_fn` that forbids the calls: `unshare` to imitate Docker, and also `seccomp` for gVisor."""
    code = [(0x20, 0, 0, 0)]
    for name in calls:
        code += [(0x15, 0, 1, NUMBERS[platform.machine()][name]), (6, 0, 0, 0x50001)]
    code.append((6, 0, 0, 0x7FFF0000))
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in code))

    def forbid():
        call_libc("prctl", 38, 1, 0, 0, 0)
        call_libc("prctl", 22, 2, struct.pack("HP", len(code), ctypes.addressof(program)), 0, 0)

    return forbid
