"""Fresh processes that do not wait for the import of Keras, which takes seconds.

Each is a fork of one server, which has imported the Keras under test and nothing of kerchive's or
of the zoo's, and has computed nothing. One runs at a time. A test of imports, of another flavour,
or of how the interpreter starts or ends uses `flavours.run` instead.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import types

import flavours

_MESSAGE_BYTES = 1 << 20


def start(*arguments):
    """Start `python -m MODULE ...` or `python -c PROGRAM ...`, with pipes of text to talk to it."""
    if flavours.HAS_GPU:
        # Importing Keras may start CUDA, which does not survive a fork.
        return flavours.start(*arguments, stdin=subprocess.PIPE)
    return Fork([str(argument) for argument in arguments])


def run(*arguments):
    """Like `start`, but wait for the process to succeed, and return what it printed."""
    return flavours.output_of(start(*arguments))


class Fork:
    """A child of the server, with the part of `subprocess.Popen` that the tests use."""

    def __init__(self, arguments):
        self._server, self.returncode = _server(), None
        with contextlib.ExitStack() as files:
            (its_input, to_it), (from_it, its_output) = os.pipe(), os.pipe()
            self.stdin = files.enter_context(open(to_it, "w"))
            self.stdout = files.enter_context(open(from_it))
            self._errors = files.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            request = json.dumps([arguments, dict(os.environ), os.getcwd()]).encode()
            socket.send_fds(self._server, [request], [its_input, its_output, self._errors.fileno()])
            os.close(its_input)
            os.close(its_output)
            self.pid = self._receive()
            self._files = files.pop_all()

    def _receive(self):
        answer = self._server.recv(_MESSAGE_BYTES)
        assert answer, "The fork server has ended"
        return int(answer)

    def kill(self):
        self._send(signal.SIGKILL)

    def terminate(self):
        self._send(signal.SIGTERM)

    def _send(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def wait(self):
        if self.returncode is None:
            self.returncode = self._receive()
        return self.returncode

    def communicate(self, timeout):
        """Its output and its errors. It is killed if it has not ended in time."""
        watchdog = threading.Timer(timeout, self.kill)
        watchdog.start()
        try:
            self.stdin.close()
            output = self.stdout.read()
            self.wait()
        finally:
            watchdog.cancel()
        self._errors.seek(0)
        return output, self._errors.read()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._files.close()
        self.wait()


@functools.cache
def _server():
    """A connection to the server, which starts on first use and ends with this process."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        process = flavours.start("-m", __name__, stdin=theirs, stdout=None, stderr=None)

    @atexit.register
    def stop():
        ours.shutdown(socket.SHUT_RDWR)
        ours.close()
        process.wait()

    return ours


def _serve():
    """Fork for each request. Only the children return, each with its arguments."""
    connection, child = socket.socket(fileno=os.dup(0)), None
    while True:
        request, streams, _, _ = socket.recv_fds(connection, _MESSAGE_BYTES, 3)
        if child:
            # Only now, so that its id was no other process's while a test could signal it.
            os.waitpid(child, 0)
        if not request:
            os._exit(0)
        if (child := os.fork()) == 0:
            connection.close()
            return _take_over(streams, *json.loads(request))
        for stream in streams:
            os.close(stream)
        connection.send(b"%d" % child)
        end = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        connection.send(b"%d" % (end.si_status if end.si_code == os.CLD_EXITED else -end.si_status))


def _take_over(streams, arguments, environment, folder):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    # The server's own knows the position of the file that it first wrote to.
    sys.stdout = os.fdopen(1, "w", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False)
    environment["PYTHONPATH"] = os.environ["PYTHONPATH"]
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    # Two forks must not draw the same numbers unless a checkpoint makes them.
    sys.modules["numpy"].random.seed()
    if torch := sys.modules.get("torch"):
        torch.seed()
    return arguments


def _main():
    gc.disable()
    is_own_package = os.environ["TF_USE_LEGACY_KERAS"] == "1"
    importlib.import_module("tf_keras" if is_own_package else "keras")
    gc.freeze()
    gc.set_threshold(flavours.GC_THRESHOLD)
    gc.enable()

    option, program, *arguments = _serve()
    sys.argv = [option, *arguments]
    if option == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(program, vars(main))


if __name__ == "__main__":
    _main()
