"""Which workers a pool ends at each moment of a command."""

import os

import psutil
import pytest

from fuselab.runtime.pool import Pool
from fuselab.runtime.process import Limits
from fuselab.runtime.roles import Moment, Role, WorkerId

USED_ONCE = {Role.WATCHER}
ENDED = {  # beside those
    Moment.TASK_ENDED: set(),
    Moment.STAGE_ENDED: {Role.MACHINE, Role.PLANNER, Role.BUILDER, Role.PROBE},
    Moment.RESULT_WAS_WRONG: {Role.JUDGE, Role.PROBE, Role.TIMER, Role.BASELINE},
    Moment.TIMED_FOR_THE_LAST_TIME: {Role.JUDGE, Role.TIMER},
    Moment.TURN_ENDED: set(Role),
}


@pytest.fixture
def pool():
    with Pool(Limits(60, 60), os.getpid, []) as pool:
        pool.max_idle = len(Role)
        yield pool


@pytest.mark.parametrize("moment", Moment)
def test_a_moment_ends_the_workers_of_its_roles_and_the_others_keep_their_processes(pool, moment):
    pids = {role: pool.call(WorkerId(role), os.getpid) for role in Role}
    pool.reach(moment)
    ended = {role for role, pid in pids.items() if not psutil.pid_exists(pid)}
    assert ended == USED_ONCE | ENDED[moment]
    assert {role for role in Role if pool.call(WorkerId(role), os.getpid) != pids[role]} == ended


def test_a_moment_that_concerns_one_worker_spares_the_others_of_its_role(pool):
    workers = [WorkerId(Role.JUDGE, "a"), WorkerId(Role.JUDGE, "ab"), WorkerId(Role.TIMER, "a")]
    pids = [pool.call(worker, os.getpid) for worker in workers]
    pool.reach(Moment.RESULT_WAS_WRONG, workers[0])
    assert list(map(psutil.pid_exists, pids)) == [False, True, True]
