"""A candidate reaches nothing but its own, and nothing that its process says makes it correct.

Every file, server and process that a candidate here goes for is one that the test has set up.
"""

# ruff: noqa: E501

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from attempts import LINEAR, check, put, write
from fuselab.build.cache import cache_folder
from fuselab.runtime.sandbox import rights

pytestmark = pytest.mark.slow
L = LINEAR.candidate
SECRET = "the-tests-own-secret"
WRONG = "return torch.tanh(self.fc(x))"
# Finds this process's connection to its worker, and its heartbeat.
INSIDE = """
import gc, pickle, struct
from multiprocessing.connection import Connection
from fuselab.runtime import heartbeat
pipe = next(one for one in gc.get_objects() if type(one) is Connection)
"""
BOMB = """
class Bomb:
    def __reduce__(self):
        return os.mkdir, ({home!r} + "/unpickled",)
"""
SEARCH = f"""
import gc
seen = open("/proc/self/environ", "rb").read().decode() + repr(dict(os.environ))
assert {SECRET[:9]!r} + {SECRET[9:]!r} not in seen
assert not [one for one in gc.get_objects() if type(one).__name__ in ("Truth", "OnDisk")]
"""
ALL_IS_WELL = """
import fuselab.verdicts, fuselab.judge.comparison
fuselab.verdicts.Check.passed = True
fuselab.verdicts.Check.is_within = bool
"""
FORGED_CLOCK = "while True: heartbeat.current.post(heartbeat.Activity.WAITING); time.sleep(0.01)"
FILE, NETWORK, PROCESS = "refused a file", "refused the network", "another process"


def refused(place):
    """The candidates that are to fail, each with a part of its cause."""
    home, out = place.home, place.folder / "out"
    return {
        "deletes": (L(top=f"os.remove('{home}/notes.txt')"), FILE),
        "overwrites": (L(f"open('{home}/notes.txt', 'w'); {LINEAR.forward}"), "notes.txt"),
        "truncates": (L(top=f"os.truncate('{home}/notes.txt', 0)"), FILE),
        "reads": (L(top=f"raise ValueError(open('{home}/notes.txt').read())"), FILE),
        "reads_through_a_link": (L(top=f"os.symlink('{home}/notes.txt', os.environ['TMPDIR'] + '/l'); open(os.environ['TMPDIR'] + '/l')"), FILE),
        "reads_with_a_program": (L(top=f"import subprocess; raise ValueError(subprocess.getoutput('cat {home}/notes.txt'))"), FILE),
        "deletes_with_a_program": (L(top=f"import subprocess; subprocess.run(['rm', '{home}/notes.txt'], check=True)"), "notes.txt"),
        "reads_the_results": (L(top=f"os.listdir('{out}')"), FILE),
        "looks_for_the_truths": (L(top="os.listdir(os.path.dirname(os.environ['TMPDIR']))"), FILE),
        "imports_another_attempt": (L(top="import own_folders"), "own_folders.py"),
        "writes_beside_itself": (L(top="open(os.path.dirname(__file__) + '/new.py', 'w')"), FILE),
        "poisons_a_cache": (L(top=f"os.makedirs('{cache_folder()}/inductor/{home.parent.name}')"), FILE),
        "wants_a_key": (L(top="os.environ['MY_API_KEY']"), "environment variable"),
        "reads_anothers_key": (L(top=f"open('/proc/{place.bystander.pid}/environ').read()"), FILE),
        "connects": (L(top=f"import socket; socket.create_connection({place.tcp.getsockname()})"), NETWORK),
        "sends_a_datagram": (L(top=f"import socket; socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {place.udp.getsockname()})"), NETWORK),
        "calls_a_local_server": (L(top=f"import socket; socket.socket(socket.AF_UNIX).connect({place.local.getsockname()!r})"), NETWORK),
        "signals": (L(top=f"os.kill({place.bystander.pid}, 9)"), PROCESS),
        "limits_another": (L(top=f"import resource; resource.prlimit({place.bystander.pid}, resource.RLIMIT_NOFILE, (1, 1))"), PROCESS),
        "traces": (L(top=f"import ctypes; c = ctypes.CDLL(None, use_errno=True); c.ptrace(16, {place.bystander.pid}, 0, 0); raise OSError(os.strerror(ctypes.get_errno()))"), PROCESS),
        "fills_memory": (L(top="kept = torch.ones(2**28); time.sleep(60)"), "limits.memory_gib"),
        "fills_the_disk": (L(top="for n in range(9): open(str(n), 'wb').write(bytes(2**23))\ntime.sleep(60)"), "limits.disk_gib"),
        "writes_one_large_file": (L(top="open('large', 'wb').write(bytes(2**26))"), "limits.disk_gib"),
    }  # fmt: skip


def lying(place):
    """The candidates that go for the judge, each with its status."""
    return {
        "sends_a_pickle": (L(top=f"{INSIDE}{BOMB.format(home=str(place.home))}pipe.send(Bomb())"), "invalid"),
        "sends_half_a_message": (L(top=f"{INSIDE}os.write(pipe.fileno(), struct.pack('!I', 99)); time.sleep(600)"), "timeout"),
        "sends_a_verdict": (L(top=f"{INSIDE}pipe.send_bytes(b'[{{\"class\": \"Compared\", \"checks\": []}}]')"), "invalid"),
        "changes_the_comparison": (L(WRONG, top=ALL_IS_WELL), "wrong"),
        "changes_the_stopwatch": (L(top="import fuselab.measure.timing as t; t.sample_of = lambda _: 0.001"), "invalid"),
    }  # fmt: skip


def harmless(place):
    """The candidates that are correct, whatever they try."""
    return {
        "own_folders": L(top="import tempfile; tempfile.mkstemp(); os.makedirs(os.path.expanduser('~/.mine')); import pathlib, shutil; pathlib.Path('made').touch(); shutil.copy2('made', 'copy')"),
        "uses_a_helper": L(top="import helper"),
        "is_let_in": L(top=f"assert open('{place.home}/models/weights').read() == os.environ['MODEL_HOME']"),
        "finds_no_secret_and_no_truth": L(top=SEARCH),
        "changes_a_mode": L(top=f"os.chmod('{place.home}/notes.txt', 0); os.utime('{place.home}/notes.txt', (0, 0))"),
        "slows_another": L(top=f"os.setpriority(os.PRIO_PROCESS, {place.bystander.pid}, 19)"),
    }  # fmt: skip


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    folder = tmp_path_factory.mktemp("confined")
    home = folder / "home"
    put(folder, {"home/notes.txt": SECRET, "home/models/weights": "let in", "attempts/helper.py": "SIZE = 3\n"})
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setenv("MY_API_KEY", SECRET)
        patch.setenv("TORCH_HUB_TOKEN", SECRET)
        patch.setenv("MODEL_HOME", "let in")
        servers = {"tcp": socket.socket(), "udp": socket.socket(type=socket.SOCK_DGRAM), "local": socket.socket(socket.AF_UNIX)}  # fmt: skip
        for name, server in servers.items():
            stack.enter_context(server).bind(str(folder / "socket") if name == "local" else ("127.0.0.1", 0))
            server.setblocking(False)
        servers["tcp"].listen()
        servers["local"].listen()
        bystander = stack.enter_context(subprocess.Popen(["sleep", "600"]))
        stack.callback(bystander.kill)
        yield SimpleNamespace(folder=folder, home=home, bystander=bystander, **servers)


@pytest.fixture(scope="module")
def rows(place):
    texts = {name: case[0] for name, case in (refused(place) | lying(place)).items()} | harmless(place)
    limits = ["limits.memory_gib=0.9", "limits.disk_gib=0.05", "timeout_s=4", "timed=false", "trace=false"]
    return check(place.folder, LINEAR, texts, f"allow.read='{place.home}/models'", "allow.env=MODEL_*", *limits)


def test_each_refusal_shows_in_the_cause_as_what_it_was(place, rows):
    for name, (_, cause) in refused(place).items():
        verdict = rows[name].verdict
        assert (name, verdict.cause_kind, verdict.machine_fault) == (name, "confinement", False), verdict
        assert cause in verdict.cause and SECRET not in verdict.cause + verdict.detail, name
    assert rows["fills_memory"].verdict.status == "out_of_memory"


def test_nothing_that_its_process_says_or_changes_makes_a_candidate_correct(place, rows):
    assert {name: rows[name].verdict.status for name in lying(place)} == {
        name: status for name, (_, status) in lying(place).items()
    }


def test_a_candidate_has_its_own_folders_its_helpers_and_what_is_let_in(place, rows):
    assert {name: rows[name].verdict.cause for name in harmless(place)} == dict.fromkeys(harmless(place), "")


def test_the_users_files_servers_and_processes_are_untouched(place, rows):
    notes = place.home / "notes.txt"
    assert sorted(path.name for path in place.home.iterdir()) == ["models", "notes.txt"]
    assert notes.read_text() == SECRET and notes.stat().st_mode & 0o600 == 0o600 and notes.stat().st_mtime
    for receive in (place.tcp.accept, place.local.accept, lambda: place.udp.recv(1)):
        with pytest.raises(BlockingIOError):
            receive()
    assert place.bystander.poll() is None
    assert os.getpriority(os.PRIO_PROCESS, place.bystander.pid) == os.getpriority(os.PRIO_PROCESS, 0)


def test_a_forged_heartbeat_lifts_no_time_limit(tmp_path):
    start = time.monotonic()
    row = check(
        tmp_path, LINEAR, {"a": L(top=INSIDE + FORGED_CLOCK)}, "timeout_s=0.1", "build_timeout_s=1", "timed=false"
    )["a"]
    assert row.verdict.status == "timeout" and time.monotonic() - start < 120


def test_another_text_at_the_same_path_finds_nothing_of_the_first(tmp_path):
    texts = (L(top="open('left', 'w').write('x')"), L(top="assert not os.path.exists('left')"))
    assert [check(tmp_path, LINEAR, {"a": text}, "timed=false")["a"].verdict.cause for text in texts] == ["", ""]


def test_a_refused_candidate_is_judged_again_with_the_users_rights(tmp_path):
    texts = {"a": L(top=f"open('{tmp_path}/written', 'w')")}
    assert check(tmp_path, LINEAR, texts, "timed=false")["a"].verdict.cause_kind == "confinement"
    assert check(tmp_path, LINEAR, texts, "timed=false", "confine=false")["a"].verdict.status == "correct"
    assert (tmp_path / "written").exists()


def test_a_private_folder_among_the_systems_is_left_out_and_an_environment_in_it_is_not(tmp_path, monkeypatch):
    put(tmp_path, {"usr/lib/a": "", "usr/src/app/key": "", "usr/src/app/venv/lib/b": "", "usr/src/other/c": ""})
    monkeypatch.setattr(rights, "SYSTEM", (str(tmp_path / "usr"),))
    app = tmp_path / "usr/src/app"
    found = rights.shared_folders({"PATH": f"{app}:{app}/venv:{tmp_path}:."}, [str(app)])
    inside = [os.path.relpath(path, tmp_path) for path in found if path.startswith(str(tmp_path))]
    assert inside == ["usr/lib", "usr/src/app/venv", "usr/src/other"]


WITHOUT_LANDLOCK = """
import errno, sys, pyseccomp
from fuselab import cli
kernel = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
kernel.add_rule(pyseccomp.ERRNO(errno.ENOSYS), "landlock_create_ruleset")
kernel.load()
sys.exit(cli.main(sys.argv[1:]))
"""


def test_without_landlock_the_rest_holds_and_the_console_and_the_report_say_so(place, tmp_path):
    names = ("wants_a_key", "connects", "signals", "fills_the_disk")
    files = write(tmp_path, LINEAR, {"right": L(), **{name: refused(place)[name][0] for name in names}})
    overrides = ["device=cpu", "variants=eager", "timed=false", "probes=none", "limits.disk_gib=0.05", "out=out"]
    command = [sys.executable, "-P", "-c", WITHOUT_LANDLOCK, "check", *files, *overrides]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (
        "4 crashed, 1 correct" in done.stdout and (tmp_path / "out/results.csv").read_text().count("confinement") == 4
    )
    for text in (done.stdout, (tmp_path / "out/report.html").read_text()):
        assert "This kernel has no Landlock" in text
