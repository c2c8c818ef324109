import gc
import subprocess
import threading
import time
import weakref

import numpy as np
import pytest
import tonnage as tn
from support import environment, host, python, random_array, run


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.safetensors"


class Pause(threading.Event):
    """A `progress` that holds a job's thread until it is set."""

    def __call__(self, done, total):
        return threading.current_thread() is threading.main_thread() or self.wait(60)


def test_a_copy_keeps_its_arrays_alive_until_it_ends(device):
    src = random_array((900, 700))
    expected, gone = src[::-1].T.copy(), weakref.ref(src)
    dst = tn.Array(tn.Storage(src.size, "float64", device), expected.shape)
    job = tn.copy_async([dst], [src[::-1].T])
    del src
    assert job.result() is None
    assert (job.done(), job.progress) == (True, (expected.nbytes, expected.nbytes))
    assert np.array_equal(host(dst), expected)
    assert gone() is None


def test_two_arrays_are_one_pair(device):
    dst = tn.Array(tn.Storage(6, "float32", device), (2, 3))
    tn.copy_async(dst, np.arange(6)).result()
    assert host(dst).tolist() == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(TypeError, match="not iterable"):
        tn.copy_async(1, 2)


def test_a_copy_is_checked_at_once():
    with pytest.raises(ValueError, match="1 destinations, but 0 sources"):
        tn.copy_async([np.zeros(2)], [])
    with pytest.raises(ValueError, match="3"):
        tn.copy_async([np.zeros(2)], [np.zeros(3)])


def test_a_load_gives_what_the_blocking_call_does(path, device):
    tn.save(path, {"a": np.ones(3, "int8"), "z": random_array((4, 5)), "m": np.ones(2)})
    job = tn.load_async(path, device, "float16", keep="m")
    assert [(name, x.dtype, x.device, x.tobytes()) for name, x in job.result().items()] == [
        (name, x.dtype, x.device, x.tobytes())
        for name, x in tn.load(path, device, "float16", keep="m").items()
    ]
    assert job.result() is job.result()


@pytest.mark.parametrize("budget", [None, 0, 3000])
def test_a_save_holds_the_values_of_its_call(path, device, budget):
    arrays = {"ours": tn.to(np.ones((20, 15)).T, device), "theirs": np.ones((20, 30))[:, ::2]}
    pause = Pause()
    job = tn.save_async(path, arrays, {"k": "v"}, budget=budget, progress=pause)
    arrays["ours"].fill_(2)
    arrays["theirs"].fill(2)
    with pytest.raises(TimeoutError):
        job.result(0.01)
    assert not job.done()
    pause.set()
    assert job.result() == [str(path)]
    assert all((host(x) == 1).all() for x in tn.load(path).values())


def test_a_cancelled_save_replaces_nothing(path):
    tn.save(path, {"old": np.ones(1)})
    pause = Pause()
    job = tn.save_async(path, {"new": np.ones(1)}, progress=pause)
    job.cancel()
    pause.set()
    with pytest.raises(RuntimeError, match="cancelled"):
        job.result()
    assert (list(tn.open(path)), list(path.parent.iterdir())) == (["old"], [path])


def test_result_raises_the_error_each_time(path):
    absent = tn.load_async(path)
    tn.save(path, {"x": np.full(2, 1e9)})
    overflowing = tn.load_async(path, dtype="float16")
    broken = tn.load_async(path, progress=lambda done, total: 1 / 0)
    for job, error in 2 * [
        (absent, FileNotFoundError),
        (overflowing, ValueError),
        (broken, ZeroDivisionError),
    ]:
        with pytest.raises(error):
            job.result()


def test_an_error_that_nobody_collected_is_a_warning(path, recwarn):
    tn.load_async(path)
    deadline = time.monotonic() + 60
    while not recwarn and time.monotonic() < deadline:
        gc.collect()
    assert "nobody asked for its result" in str(recwarn.pop().message)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("overflow()", 1),
        ("job = overflow()", 1),
        ("tn.save_async('/dev/null/a', {})", 1),
        ("atexit.register(overflow)", 1),
        ("overflow(); sys.exit(3)", 3),
        ("with contextlib.suppress(ValueError): overflow().result()", 0),
        ("overflow().cancel()", 0),
        ("in_child('fork', overflow)", 1),
        ("in_child('spawn', overflow)", 1),
        ("in_child('fork', save)", 0),
    ],
)
def test_a_failed_save_that_nobody_asked_about_fails_the_process(tmp_path, path, ending, status):
    code = f"""
        import array, atexit, contextlib, multiprocessing, sys
        import tonnage as tn

        def save(value=1):
            return tn.save_async(sys.argv[1], dict(x=array.array("f", [value])), dtype="float16")

        def overflow():
            return save(1e9)

        def in_child(method, work):
            child = multiprocessing.get_context(method).Process(target=work)
            child.start()
            child.join()
            sys.exit(child.exitcode)

        if __name__ == "__main__":
            print("flushed")
            {ending}
    """
    done = subprocess.run(
        python(tmp_path, code, path), capture_output=True, text=True, env=environment(), timeout=60
    )
    assert (done.returncode, done.stdout) == (status, "flushed\n"), done.stderr
    if "cancel" not in ending:  # A save that fails before it is cancelled still warns.
        assert ("nobody asked for its result" in done.stderr) == (status != 0)


@pytest.mark.parametrize(
    ("variable", "value", "ranks"),
    [
        ("LOCAL_WORLD_SIZE", "16", 16),
        ("SLURM_STEP_TASKS_PER_NODE", "4(x2)", 4),
        ("WORLD_SIZE", "512", 8),
    ],
)
def test_local_ranks_divide_the_hosts_spare_memory(monkeypatch, variable, value, ranks):
    alone = tn._core._spare_host_bytes()
    monkeypatch.setenv(variable, value)
    assert tn._core._spare_host_bytes() == pytest.approx(alone / ranks, rel=0.4)


@pytest.mark.parametrize("place", ["main", "child", "atexit", "daemon"])
def test_a_process_that_exits_finishes_its_saves(tmp_path, path, place):
    code = """
        import atexit, multiprocessing, sys, threading, time
        import numpy as np

        def work():
            import tonnage as tn
            slowly = lambda done, total: time.sleep(0.1)
            tn.save(sys.argv[1], {"x": np.zeros(1 << 20)})
            tn.load_async(sys.argv[1], progress=slowly)
            tn.copy_async([np.zeros(1 << 22)], [np.zeros(1 << 22, "int8")])
            tn.save_async(sys.argv[1], {"x": np.ones(1 << 20)}, progress=slowly)

        if sys.argv[2] == "main":
            work()
        elif sys.argv[2] == "atexit":
            atexit.register(work)
            import tonnage
        else:
            kind = multiprocessing.get_context("fork").Process
            kind = kind if sys.argv[2] == "child" else threading.Thread
            worker = kind(target=work, daemon=True)
            worker.start()
            worker.join()
    """
    run(tmp_path, code, path, place)
    assert host(tn.load(path)["x"]).all()


def test_a_process_that_exits_reports_a_job_that_it_still_holds(tmp_path, path):
    code = """
        import sys, warnings
        import tonnage as tn
        warnings.showwarning = lambda message, *_: print(message)
        job = tn.load_async(sys.argv[1])
    """
    assert "No such file" in run(tmp_path, code, path)


def test_a_child_of_multiprocessing_reports_a_job_that_it_still_holds(tmp_path, path):
    code = """
        import multiprocessing, sys, warnings
        import numpy as np
        import tonnage as tn
        warnings.showwarning = lambda message, *_: print(message, flush=True)

        def work():
            global job
            job = tn.save_async(sys.argv[1], {"x": np.full(8, 1e9)}, dtype="fp16")

        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
    """
    assert "nobody asked for its result" in run(tmp_path, code, path)
