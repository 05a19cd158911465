"""Cutting Gloo's sockets from outside."""

import select
import socket
import sys
import time

import pytest

from pathwaysutils._private import gloo, polls, runtime

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs epoll")


@pytest.fixture
def watched():
    """A poll set with a listener and a connection, which nobody reads."""
    with (
        select.epoll() as poll,
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as near,
        listener.accept()[0] as far,
    ):
        poll.register(listener, select.EPOLLIN)
        poll.register(near, select.EPOLLIN)
        far.sendall(b"for a collective that failed")
        yield poll, listener, near


def test_a_hung_up_socket_is_reported_once_each_time_and_stays_in_the_set(watched):
    poll, _, near = watched
    for watch in polls.watches(poll.fileno()):
        watch.shut_down()
    hung_up = [(near.fileno(), select.EPOLLIN | select.EPOLLHUP)]
    assert poll.poll(0) == poll.poll(0) == hung_up
    for _ in range(2):
        (watch,) = filter(polls.Watch.is_hung_up, polls.watches(poll.fileno()))
        watch.report_once()
        assert (poll.poll(0), poll.poll(0)) == (hung_up, [])
    poll.unregister(near)


def test_a_cut_leaves_nothing_to_spin_on_and_spares_the_listener(watched):
    poll, listener, near = watched
    collectives = gloo.Collectives(runtime._private_store(), "127.0.0.1", 1)
    collectives._polls = {poll.fileno()}
    collectives.cut()
    assert near.recv(100) == b"for a collective that failed" and near.recv(100) == b""
    deadline = time.monotonic() + 30
    while poll.poll(0):
        assert time.monotonic() < deadline
    with socket.create_connection(listener.getsockname()):
        assert listener.fileno() in dict(poll.poll(30))
    collectives._polls = set()
