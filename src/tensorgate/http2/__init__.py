"""HTTP/2 for servers and clients, with no I/O. Section numbers are those of RFC 9113."""
