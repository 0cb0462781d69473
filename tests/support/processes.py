"""Runs a function in a process of its own, forked from one that has done the imports, so that it starts at once."""

import multiprocessing
import os
import sys

from multi_token.cli.main import main

# The server that forks has a search path of its own.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]))
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["preloaded"])


def start_command(arguments, *, environment=(), log=None):
    process = FORKS.Process(target=_run_command, args=(arguments, {**os.environ, **dict(environment)}, log))
    process.start()
    return process


def _run_command(arguments, environment, log):
    os.environ.update(environment)
    if log:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), sys.stderr.fileno())
    sys.exit(main(arguments))
