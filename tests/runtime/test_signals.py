import os
import signal

from fuselab.runtime.process import Limits
from fuselab.runtime.roles import Role, WorkerId
from fuselab.tasks import remote


def test_a_worker_outlives_the_signals_that_a_scheduler_sends_to_every_process():
    worker = WorkerId(Role.MACHINE)
    with remote.new_pool(Limits(30, 120)) as pool:
        pid = pool.call(worker, os.getpid)
        for number in (signal.SIGUSR2, signal.SIGTERM, signal.SIGINT):
            pool.call(worker, signal.raise_signal, number)
        assert pool.call(worker, os.getpid) == pid != os.getpid()
