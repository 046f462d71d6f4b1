"""Run a command in a network namespace that has only loopback, since TensorFlow's workers listen on all interfaces."""

import fcntl
import os
import socket
import struct
import sys

IN_NAMESPACE = ["unshare", "--map-root-user", "--net", sys.executable, __file__]
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1

if __name__ == "__main__":
    with socket.socket() as control_socket:
        fcntl.ioctl(control_socket, _SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", _IFF_UP))
    os.execvp(sys.argv[1], sys.argv[1:])
