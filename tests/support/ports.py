"""Ports for programs that must be told their number before they start."""

import socket
import sys

_reservations = []


def reserved_port():
    """A loopback port that a listener with `SO_REUSEADDR` can take, at any time and again and again.

    It stays bound, so Linux gives it to nobody who asks for any port. Others would refuse the listener.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    port = reservation.getsockname()[1]
    if sys.platform == "linux":
        _reservations.append(reservation)
    else:
        reservation.close()
    return port
