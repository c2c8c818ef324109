"""Shared memory, fork and exit."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tonnage as tn
from support import environment, python, run

SPAWN = multiprocessing.get_context("spawn")


def shared_files():
    # Other threads may close a descriptor meanwhile, which `realpath` doesn't mind.
    links = [os.path.realpath(each) for each in Path("/proc/self/fd").iterdir()]
    open_ones = [each for each in links if "memfd:tonnage" in each]
    return len(open_ones) + Path("/proc/self/maps").read_text().count("memfd:tonnage")


def serve(link, *storages):
    """Runs the lines that it is sent, on the storages that it is sent."""
    held = {"tn": tn, "s": list(storages)}
    while (message := link.recv()) is not None:
        link.send(eval(message, held) if isinstance(message, str) else held["s"].append(message))


@pytest.fixture
def child():
    started = []

    def start(*storages):
        here, there = SPAWN.Pipe()
        process = SPAWN.Process(target=serve, args=(there, *storages))
        process.start()
        there.close()
        started.append((here, process))
        return lambda message: here.send(message) or here.recv()

    yield start
    for link, process in started:
        link.send(None)
        process.join()
        assert process.exitcode == 0


def test_sharing_keeps_the_values_and_fixes_the_size(device):
    before = shared_files()
    s = tn.Storage([1, 2, 3], device=device)
    view = s[1:]
    with pytest.raises(BufferError, match="can't share a storage while a view"):
        s.share_memory_()
    assert view.share_memory_() is view
    view.fill_(7)
    assert (s.is_shared(), s.device, s.tolist(), s.share_memory_()) == (True, device, [1, 7, 7], s)
    with pytest.raises(BufferError, match="can't resize shared memory"):
        s.resize_(1)
    with pytest.raises(BufferError, match="clone it first"):
        tn.Storage.from_buffer(bytearray(1)).share_memory_()
    del s, view
    tn.trim(device)
    assert shared_files() == before


def test_a_shared_storage_travels_without_a_copy(child, device):
    s = tn.Storage(range(6), "int32", device).share_memory_()
    array = tn.to(np.ones((2, 3)).T, device, "float16").share_memory_()
    private = tn.Storage([1], device=device)
    ask = child(s, s[4:])
    for each in array, private, tn.Storage(0, device=device).share_memory_():
        ask(each)
    assert ask("[x.fill_(9).tolist() for x in s[1:]]") == [[9, 9], [[9, 9]] * 3, [9], []]
    assert (s.tolist(), array.tolist(), private[0]) == ([0, 1, 2, 3, 9, 9], [[9, 9]] * 3, 1)
    ask("s[0][:1]").fill_(5)  # It travels on from a receiver too.
    assert s[0] == ask("s[0][0]") == 5


def test_the_receivers_data_stays_when_the_sender_drops_it(child, device):
    ask = child()
    ask(tn.Storage(1 << 20, device=device).share_memory_().fill_(1))
    others = [tn.Storage(1 << 20, device=device).fill_(2).share_memory_() for _ in range(4)]
    assert ask("set(s[0].tolist())") == {1}
    assert others[0][0] == 2


def test_a_shared_file_travels_even_without_its_name(child, tmp_path):
    s = tn.Storage.from_file(tmp_path / "a", "int16", size=4, offset=5000, shared=True)
    (tmp_path / "a").unlink()
    child(s[1:])("s[0].fill_(3).size()")
    assert s.tolist() == [0, 3, 3, 3]


def send_and_return(queue, device):
    queue.put(tn.Storage([4, 5], device=device).share_memory_())


def test_a_storage_outlives_the_child_that_made_it(device):
    queue = SPAWN.Queue()
    process = SPAWN.Process(target=send_and_return, args=(queue, device))
    process.start()
    s = queue.get()
    process.join()
    assert (process.exitcode, s.is_shared(), s.tolist()) == (0, True, [4, 5])


def test_a_kill_leaves_nothing_behind(tmp_path, device):
    code = """
        import multiprocessing, sys, time
        from multiprocessing.reduction import ForkingPickler
        import tonnage as tn

        s = tn.Storage(1 << 20, device=sys.argv[1]).share_memory_()
        arrived = ForkingPickler.loads(ForkingPickler.dumps(s))
        print(bytes(ForkingPickler.dumps(s)).hex(), flush=True)
        time.sleep(300)
    """
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    before = set(Path("/dev/shm").iterdir())
    options = {"env": {**environment(), "TMPDIR": str(scratch)}, "stdout": subprocess.PIPE}
    with subprocess.Popen(python(tmp_path, code, device), text=True, **options) as process:
        message = bytes.fromhex(process.stdout.readline())
        mapped = Path(f"/proc/{process.pid}/maps").read_text()
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "/dev/shm/sem." not in mapped  # So new semaphores are those of other programs.
    new = set(Path("/dev/shm").iterdir()) - before
    left = [each for each in new if not each.name.startswith(("sem.", "tonnage-test-"))]
    assert (list(scratch.iterdir()), left) == ([], [])
    with pytest.raises(RuntimeError, match="its sender has exited"):
        multiprocessing.reduction.ForkingPickler.loads(message)


def test_a_forked_child_does_host_work_and_is_told_why_not_more(tmp_path, device):
    code = """
        import multiprocessing, sys
        import tonnage as tn

        kept = tn.Storage(1 << 24).fill_(3).to(sys.argv[1], "float16")
        shared = tn.Storage(1).share_memory_()

        def work(queue):
            shared.copy_(tn.Storage(1 << 24).fill_(7).half()[-1:])
            try:
                queue.put(kept[0])
            except RuntimeError as error:
                queue.put("fork" if "fork" in str(error) else error)
            queue.put(shared)

        fork = multiprocessing.get_context("fork")
        queue = fork.Queue()
        queue.put(shared)  # The child inherits a sender that has started.
        queue.get()
        process = fork.Process(target=work, args=[queue])
        process.start()
        while shared[0] != 7:
            pass
        print(queue.get(), queue.get()[0])
        process.join()
        print(process.exitcode, kept[0])
    """
    assert run(tmp_path, code, device).split() == [
        "fork" if device.startswith("cuda") else "3.0",
        "7.0",
        "0",
        "3.0",
    ]


def test_exits_cleanly_with_storages_exports_and_threads_alive(tmp_path, device):
    code = """
        import sys, threading, time
        import numpy as np
        import tonnage as tn

        device = sys.argv[1]
        stream = None if device == "cpu" else tn.Stream()
        sys.kept = storage = tn.Storage(1 << 22, device=device, stream=stream)
        np.kept = [np.from_dlpack(storage, device="cpu"), storage.__dlpack__(), storage[1:]]
        np.kept += [tn.from_dlpack(np.ones(4)), tn.Storage(4, device=device).share_memory_()]
        np.kept.append(np.kept)

        def work():
            while True:
                tn.to(np.ones(1 << 20), device, "float16", stream)

        for _ in range(2):
            threading.Thread(target=work, daemon=True).start()
        time.sleep(0.05)
        print("leaving")
    """
    for _ in range(5):
        assert run(tmp_path, code, device) == "leaving"


@pytest.mark.parametrize(
    "call",
    [
        "tn.load(path, progress=stay)",
        "tn.load(path, dtype='float16', on_overflow=stay)",
        "tn.save(path + '.safetensors', {'w': np.ones(1)}, progress=stay)",
        "tn.Storage(map(stay, [1]))",
        "tn.Storage(1).fill_(Slow())",
        "tn.to(Slow())",
        "tn.from_dlpack(np.ones(1).view(Lingering))",
    ],
)
def test_exits_cleanly_while_a_daemon_thread_runs_python_code_within_a_call(tmp_path, call):
    code = f"""
        import sys, threading, time
        import numpy as np
        import tonnage as tn

        path, inside = sys.argv[1], threading.Event()

        def stay(*_):
            inside.set()
            while True:
                time.sleep(0.001)

        class Slow:
            __index__ = __dlpack__ = __dlpack_device__ = stay

        class Lingering(np.ndarray):
            __del__ = stay

        class SlowExit:  # Gives the thread time to ask for the GIL once Python has begun to exit.
            def __del__(self, sleep=time.sleep):
                sleep(0.1)

        sys.kept = SlowExit()
        tn.save(path, {{"w": np.float32([1e9])}})
        threading.Thread(target=lambda: {call}, daemon=True).start()
        print(inside.wait(60))
    """
    assert run(tmp_path, code, tmp_path / "a.safetensors") == "True"


def test_the_exiting_thread_can_still_load(tmp_path):
    code = """
        import os, sys
        import tonnage as tn

        class Late:
            def __del__(self, load=tn.load, write=os.write, path=sys.argv[1]):
                load(path, progress=lambda done, total: done != total or write(1, b"loaded"))

        tn.save(sys.argv[1], {"w": b"ab"})
        late = Late()
    """
    assert run(tmp_path, code, tmp_path / "a.safetensors") == "loaded"


def test_host_storages_are_mpi_buffers(tmp_path):
    pytest.importorskip("mpi4py")
    launcher = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    if not launcher or subprocess.run([launcher, "-n", "2", "true"]).returncode:
        pytest.skip("mpiexec is missing or won't start here; Open MPI's refuses to run as root")
    code = """
        import tonnage as tn
        from mpi4py import MPI

        world = MPI.COMM_WORLD
        total, narrow = tn.DoubleStorage(2), tn.BFloat16Storage([world.rank + 5])
        world.Allreduce(tn.DoubleStorage([1, world.rank]), total)
        world.Bcast([narrow, MPI.BYTE], root=1)
        if world.rank == 0:
            print(total.tolist(), narrow.tolist())
    """
    assert run(tmp_path, code, launcher=[launcher, "-n", "2"]) == "[2.0, 1.0] [6.0]"


def test_received_views_of_one_storage_share_one_mapping(child, device):
    s = tn.Storage(np.arange(1 << 22), "int32", device).share_memory_()
    ask = child(s[1000:], s[:-1000])
    assert ask("s[0].data_ptr() - s[1].data_ptr()") == 4000
    ask("s[0].copy_(s[1]).size()")
    np.testing.assert_array_equal(s[1000:].cpu(), np.arange((1 << 22) - 1000))
