"""What the process holds once its arrays are gone."""

import pickle

import pytest
import tonnage as tn
from support import run


@pytest.mark.parametrize("call", ["tn.load(path)", "[tn.to(x, 'cpu', 'int8') for x in parts]"])
def test_dropped_arrays_go_back_to_the_system(tmp_path, call):
    code = f"""
        import mmap, sys
        from pathlib import Path
        import tonnage as tn

        def resident_mib():
            return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE >> 20

        path = sys.argv[1]
        parts = [tn.Storage(8 << 20, "uint8").fill_(1)] * 32
        tn.save(path, {{f"w{{i}}": part for i, part in enumerate(parts)}})
        before = resident_mib()
        state = {call}
        print(resident_mib() - before)
        del state
        print(resident_mib() - before)
    """
    held, kept = map(int, run(tmp_path, code, tmp_path / "model.safetensors").split())
    assert held > 200
    assert kept < 96


@pytest.mark.gpu
def test_a_region_sleeps_and_wakes():
    with tn.Region() as region:
        inside = tn.Storage([1, 2], "int32", "cuda")
    outside = inside.clone()
    region.sleep()
    assert (region.is_asleep, region.memory_usage().reserved_bytes) == (True, 0)
    for call in inside.tolist, lambda: tn.copy(outside, inside), inside.__dlpack__:
        with pytest.raises(RuntimeError, match="asleep"):
            call()
    for call in lambda: inside.resize_(1 << 20), inside.share_memory_:
        with pytest.raises(BufferError, match="asleep"):
            call()
    assert outside.tolist() == [1, 2]
    region.wake()
    assert inside.tolist() == [1, 2]


@pytest.mark.gpu
def test_a_region_takes_a_program_s_own_attributes():
    region = tn.Region()
    region.name = "cache"
    assert vars(region) == {"name": "cache"}


def test_memory_usage_can_be_sent_to_another_process():
    call = pickle.loads(pickle.dumps(tn.memory_usage))
    held = tn.Storage(1 << 20, "uint8")
    assert call(device="cpu").live_bytes >= held.nbytes


def test_a_region_lies_on_a_gpu():
    with pytest.raises(ValueError, match="GPU"):
        tn.Region("cpu")
