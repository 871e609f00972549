"""Run a command where only the loopback network exists.

TensorFlow's and PyTorch's servers listen on every interface, and have no option against it.
"""

import fcntl
import os
import socket
import struct
import sys

_SET_FLAGS, _UP_AND_RUNNING = 0x8914, 0x41


def main(*command):
    if "KERCHIVE_CONFINED" not in os.environ:
        os.environ["KERCHIVE_CONFINED"] = "1"
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        os.execvp("unshare", ["unshare", "--net", *as_root, sys.executable, __file__, *command])
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP_AND_RUNNING))
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
