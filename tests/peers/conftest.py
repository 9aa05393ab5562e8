import socket

import pytest

import fusedjax
import torch_ref


@pytest.fixture(params=[fusedjax, torch_ref], ids=["fusedjax", "torch_ref"])
def lib(request, quick_cpu_compilation):
    """The reference is held to the peers too, since every other test trusts it."""
    return request.param


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    """TRL's trainers report their use from a thread, where raising would not fail the test."""
    attempts = []

    def refuse(*args, **kwargs):
        attempts.append(args)
        raise OSError("These tests do not use the network.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not attempts
