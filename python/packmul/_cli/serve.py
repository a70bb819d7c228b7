"""`packmul serve`."""

import argparse
import contextlib
import ipaddress
import os
import socket

from packmul._cli.opening import open_model
from packmul._cli.text import note
from packmul._server import app
from packmul._server.service import Service

KEY_VARIABLE = "PACKMUL_API_KEY"


def run(arguments: argparse.Namespace) -> None:
    key = os.environ.get(KEY_VARIABLE) if arguments.api_key is None else arguments.api_key
    # An unset shell variable must not open the server to all.
    for name, value in {"the API key": key, "--host": arguments.host}.items():
        if value is not None and not value.strip():
            raise ValueError(f"{name} is empty")
    # A signal is how a server should end. Once it has shut down, uvicorn raises it again.
    with (
        contextlib.suppress(KeyboardInterrupt),
        _listen(arguments.host, arguments.port) as listener,
    ):
        model, options = open_model(arguments)
        try:
            batch = model.batch(
                running=arguments.parallel,
                kept=2 * arguments.parallel,
                cache_bytes=int(arguments.cache_memory * 1e9),
                prompt_rows=64,
            )
        except ValueError as error:
            raise ValueError(f"--cache-memory is too small for the {error}") from None
        if batch.context < model.decoder.context:
            note(f"the context is {batch.context} tokens, which is what --cache-memory holds")
        places = arguments.parallel + arguments.queue
        host, port = listener.getsockname()[:2]
        if key is None and not ipaddress.ip_address(host).is_loopback:
            note("there is no --api-key, so anyone who can reach this port can use the model")
        note(
            f"serving {arguments.model} at http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        )
        app.serve(Service(model, arguments.model, options, batch, places), key, listener)


def _listen(host: str, port: int) -> socket.socket:
    """Before the model is loaded, so that a port in use is reported at once."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise OSError(f"can't listen on {host}, port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which connections inherit
    return listener
