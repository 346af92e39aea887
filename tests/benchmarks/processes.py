"""Run part of a benchmark in a fork, which pays for no imports. The parent must not have used CUDA or OpenMP."""

import atexit
import multiprocessing


class Worker:
    """Calls `function(line, *arguments)`. If that fails, its traceback is printed and `hear` raises."""

    def __init__(self, function, *arguments):
        self._line, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=function, args=(theirs, *arguments), daemon=True)
        self._process.start()
        theirs.close()
        atexit.register(self.kill)  # Lightning swallows the SIGTERM that multiprocessing would send

    def hear(self):
        return self._line.recv()

    def kill(self):
        self._process.kill()
        self._process.join()
