"""Answers HTTP on port 80, echoes UDP on port 7, and resolves every name to its argument."""

import socket
import sys
import threading
from contextlib import suppress


def serve_pages(listener):
    while True:
        with suppress(OSError), listener.accept()[0] as client:
            client.recv(4096)
            client.sendall(b"HTTP/1.0 200 OK\r\n\r\nserved")


def answer(server, reply):
    while True:
        packet, sender = server.recvfrom(512)
        server.sendto(reply(packet), sender)


def resolve(query):
    question = query[12 : query.index(b"\0", 12) + 5]
    wants_ipv4 = question[-4:-2] == b"\0\1"
    record = b"\xc0\x0c\0\1\0\1\0\0\0\1\0\4" + socket.inet_aton(sys.argv[1])
    counts = bytes([0, 1, 0, wants_ipv4, 0, 0, 0, 0])
    return query[:2] + b"\x81\x80" + counts + question + record * wants_ipv4


for port, reply in ((7, bytes), (53, resolve)):
    (server := socket.socket(type=socket.SOCK_DGRAM)).bind((sys.argv[1], port))
    threading.Thread(target=answer, args=(server, reply)).start()
threading.Thread(target=serve_pages, args=[socket.create_server(("", 80))]).start()
print("ready", flush=True)
